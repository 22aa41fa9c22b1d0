"""JSON schemas, regular expressions and choices: checked, simplified and written as grammars.

`constraint.py` is the way in. It checks a schema with `schemas.py` and `schema_versions.py`, and
reduces it with `simplifying.py`. `patterns.py` does the like for a regex. Other people's servers
get the result through `portable.py`, and our own engines write it as EBNF with `grammar/`. A
grammar may be looser than its schema, so `validation.py` checks each finished reply.
"""
