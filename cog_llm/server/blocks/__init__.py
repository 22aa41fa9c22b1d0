"""What the dialects share whose turns are lists of blocks: reasoning, text and calls."""
