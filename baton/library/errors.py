"""What the library raises."""


class BatonError(Exception):
    """A call failed: the model is closed, its workers keep dying, or new weights do not fit."""


class LaunchError(BatonError):
    """The model could not start. The message says what to change."""


class RequestError(BatonError, ValueError):
    """A prompt or a parameter is refused. The message names it."""
