class GrammarError(Exception):
    """A grammar is refused. The message is one line, for the client."""


class MatcherLostError(Exception):
    """A matcher's state has gone with a process. A new one can catch up."""
