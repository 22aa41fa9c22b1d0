"""Runs requests on an engine. Front ends reach it only through `LLM`."""
