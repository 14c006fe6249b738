"""The one vector layer in which every host kernel is written, and what compiles it."""
