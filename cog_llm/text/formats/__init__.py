"""How a model writes its replies: known formats, and finding out which one it has."""
