"""What requests and responses are made of, whatever the route."""
