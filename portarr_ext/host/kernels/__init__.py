"""Each kernel is a function that writes its code, from a frame of named fields."""
