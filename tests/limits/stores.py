"""The limits on what is kept: pages in tiers, leases, traces and spans."""

CASES = []
