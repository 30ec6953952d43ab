class UpdateFailed(Exception):
    """The call has changed nothing, unless this is an OutcomeUnknown: every rank has the weights that it had."""


class StoreUnavailable(UpdateFailed):
    """The shared store could not be used. The call is not at fault, and may be made again."""


class OutcomeUnknown(StoreUnavailable):
    """The change may have been saved. If so, the whole fleet follows it."""
