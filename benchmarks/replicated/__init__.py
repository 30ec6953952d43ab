"""A fleet with two of everything on one host, clients that reconnect, and the faults that they must outlive."""
