"""What a request passes before its route: the connection, keys and the gate."""
