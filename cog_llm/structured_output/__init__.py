"""JSON schemas, regular expressions and choices: checked, simplified and written as grammars."""
