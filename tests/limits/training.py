"""The limits that a trainer, an operator or a draft head's training meets."""

CASES = []
