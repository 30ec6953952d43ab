"""The limits on what a rank runs at once, in which order, and how far it drafts."""

CASES = []
