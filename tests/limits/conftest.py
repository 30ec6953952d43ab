from tests.engine.device.cuda.target import ON_GPU  # noqa: F401  # it must come before any import of triton
