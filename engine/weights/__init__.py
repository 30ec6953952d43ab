"""A model's files, and how its weights get onto a device."""
