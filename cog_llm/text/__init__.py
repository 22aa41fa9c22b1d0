"""Prompts in and text out. Apart from loading a tokenizer, nothing here does I/O.

In: `templates.py` or `chat_template/` makes the prompt's text, and `tokenizer.py` its ids.
Out: `output_processor.py` passes each token through `detokenizer.py` and `reasoning.py`, and then
the answer through `stops.py` and `tool_parser/`. `formats/` says which markup the model writes.
"""
