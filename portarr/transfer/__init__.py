"""Moving arrays and trees between devices and dtypes."""
