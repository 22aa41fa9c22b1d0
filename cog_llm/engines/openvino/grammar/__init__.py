"""The EBNF that the CPU engine's XGrammar gets for a schema or a regex.

XGrammar can write one itself, but OpenVINO gives no way to bound its white space, and a count in
it makes every step try the whole vocabulary. Here each state of a string is a rule that leads only
to the next, which XGrammar judges once, when it compiles the grammar. What would take too long
even then is loosened, since the finished reply is validated.
https://github.com/mlc-ai/xgrammar/blob/main/cpp/grammar_compiler.cc
"""
