"""PEFT's LoRA adapters: finding their base, merging them into it, and serving them beside it."""
