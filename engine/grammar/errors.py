class GrammarError(Exception):
    """A grammar is refused. The message is one line, for the client."""
