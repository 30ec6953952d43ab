"""Checks and measures Baton on a GPU. docs/cuda.md describes it."""
