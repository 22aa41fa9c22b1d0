"""What every HTTP dialect shares: the server, its key, limits, errors and metrics."""
