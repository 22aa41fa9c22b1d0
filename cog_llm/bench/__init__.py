"""`cog-llm bench`: a load generator for Cog, OpenAI-compatible and Triton servers."""
