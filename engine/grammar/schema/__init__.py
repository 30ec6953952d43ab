"""JSON Schema, translated into EBNF. Every text of the grammar is valid under the schema, or the schema is refused.

xgrammar has a translator of its own, but it skips what it cannot express without saying so.
"""
