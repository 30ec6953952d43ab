"""`LLM` and `AsyncLLM`. The router runs in a process of its own, `host`, which the caller's reaches by a socket pair.

The caller's process imports neither `host` nor `calls`, and nothing of `engine`, `disagg` or `server`: it may have
modules of those names, and its signals, logging and garbage collector are its own.
"""
