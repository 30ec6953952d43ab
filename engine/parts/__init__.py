"""A model as data: a `ModelSpec`, and a file for each kind of part. Only `bind` needs torch."""
