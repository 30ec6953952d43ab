"""What `baton serve` and `baton router` are made of: the port, the signals, the HTTP server and the children."""
