"""Constrained output: grammars are compiled in other processes, and matched in the worker."""
