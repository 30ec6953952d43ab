"""What lasts from one step to the next: KV pages, rows, and the FutureMap."""
