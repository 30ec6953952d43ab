"""Child processes: the one way to start and watch them, and the server that they are forked from."""
