"""Seeded fault testing on the simulator.

The seeds do not reach kernels, tensor-parallel followers, real grammars, sampling masks, files, trainers' process
groups, ZMQ or HTTP. The soak in benchmarks/ runs on real processes.
"""
