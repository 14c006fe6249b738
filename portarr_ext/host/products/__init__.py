"""Matrix products that one call to BLAS serves badly."""
