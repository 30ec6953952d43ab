"""Rewrites a JSON schema as a choice between plain shapes, and those as Lark. Whatever that allows is valid."""
