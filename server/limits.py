"""What one HTTP request may ask for. The limits on sampling parameters are in engine.request."""

MAX_HEADER_BYTES = 64 << 10  #: A request's line and headers
MAX_BODY_BYTES = 32 << 20  #: A request's body
MAX_OPEN_BODY_BYTES = 1 << 30  #: The bodies of all open requests
MAX_JSON_DEPTH = 200  #: Depth of a body's JSON, as its parser allows
MAX_JSON_VALUES = 4 << 20  #: Values in a body
MAX_JSON_STRINGS = 1 << 20  #: Strings in a body, keys included
MAX_JSON_CONTAINERS = 1 << 17  #: Lists and objects in a body, which are slow to validate
MAX_REQUEST_ID_CHARACTERS = 128  #: Characters in an `X-Request-Id` that is kept
MAX_TEXT_CHARACTERS = 4 << 20  #: Characters in a text, however long the context
MAX_SHORT_CONTEXT_CHARACTERS = 1 << 19  #: Characters that a text may have however short the context
CHARACTERS_PER_TOKEN = 8  #: Between those two, characters for each token of context (twice that of prose)
MAX_N = 128  #: `n`
MAX_CHOICES = 2048  #: Prompts times `n` in a request
MAX_REQUEST_TOKENS = 1 << 22  #: Prompt tokens times `n` in a request
MAX_STOP_STRINGS = 64  #: Stop strings
MAX_STOP_CHARACTERS = 1024  #: Characters in a stop string
MAX_GRAMMAR_CHARACTERS = 1 << 20  #: Characters in a grammar
MAX_STORED_BYTES = 256 << 20  #: All stored responses, with their conversations
MAX_NAME_CHARACTERS = 256  #: Characters in a name, such as a `rid`, a `cache_salt` or an adapter's
