"""The built-in backends. Each is reached through the `portarr.backends` entry points."""
