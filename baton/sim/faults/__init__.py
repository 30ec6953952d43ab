"""Seeded fault testing on the simulator. docs/fault-testing.md describes it."""
