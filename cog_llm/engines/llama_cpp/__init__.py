"""llama.cpp's server, which runs GGUF files."""
