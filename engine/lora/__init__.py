"""LoRA adapters: their files, where they apply in a model, and their slots on a device."""
