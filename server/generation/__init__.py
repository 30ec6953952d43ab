"""The core under every API. It knows no HTTP: a conversation or a prompt goes in, and typed events come out."""
