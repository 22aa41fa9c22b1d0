"""Reading tool calls out of an answer, in any format that can be written down as data."""
