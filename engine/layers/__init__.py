"""The forward pass, and the tables that it reads."""
