"""The programs of the benchmarks as a user of each library writes them, without portarr."""
