"""A request's way through a running model: planning, admission, generating and reading."""
