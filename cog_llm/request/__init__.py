"""What a caller may ask for and what comes back, the same for every front end and engine."""
