"""GGUF files: finding them, and taking from them what a checkpoint has as small files."""
