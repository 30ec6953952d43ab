class UpdateFailed(Exception):
    """The call has changed nothing: every rank has the weights that it had."""
