"""Loads and their results, shared by `baton bench` and the simulator. Nothing here knows of HTTP or of a clock."""
