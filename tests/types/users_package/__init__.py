"""A user's package, as `mypy --strict` should see it."""
