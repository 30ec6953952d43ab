"""Each family turns its config.json into a `ModelSpec`, and says how its checkpoints name their tensors. No torch."""
