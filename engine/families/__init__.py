"""What a model's config says of its shape and its arithmetic. No torch."""
