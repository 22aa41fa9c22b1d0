"""What the dialects share whose turns are lists of blocks: thoughts, texts and calls."""
