"""The chat page: static files that talk to the OpenAI routes."""
