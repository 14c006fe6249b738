"""Backends, devices, and the choice of a route for each call."""
