"""Rewrites a JSON schema as a choice between plain shapes, and those as Lark. Whatever that allows is valid.

llguidance's own reader allows some invalid texts, such as the date 2023-02-29, and refuses lookaheads and `not`.
"""
