"""Capacity planning: what hardware costs, measured or estimated, and what a fleet on it makes of a load."""
