"""`cog-llm batch`: a file of rows in, a file of results out, resumable at any moment."""
