"""The responses that a later request may go on from."""
