"""The Cog predictor, running it without Docker, and the project that `init` writes for it."""
