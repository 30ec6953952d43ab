"""Notes each call that would start CUDA's driver, even where there is none. A fork after one can use no GPU."""

import torch

calls = []
for name in ("is_available", "device_count", "init", "_lazy_init"):
    setattr(torch.cuda, name, lambda name=name: calls.append(name))
