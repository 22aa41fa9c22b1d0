"""How a model writes its reasoning and its tool calls.

`recognition.py` finds a model's format at load. It is one that `declared.py` reads from a
`response_template`, one of the families in `known.py`, or else one that `learning.py` works out
from the chat template. `reply_format.py` holds the result, compiled for the model's tokenizer.
"""
