"""Prompts in and text out. Apart from loading a tokenizer, nothing here does I/O."""
