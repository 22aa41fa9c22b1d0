"""From a Hub id, a folder or a tarball to a folder that an engine can load.

`sources/` reaches a model's files, and `cache/` keeps whatever is downloaded or made from them.
`lora/` merges adapters, `gguf/` reads GGUF files, and `convert/` makes the CPU engine's graph. The
result is a `Model`, which `pack.py` can write as a tarball.
"""
