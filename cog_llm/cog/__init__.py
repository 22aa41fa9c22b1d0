"""The Cog predictor, and running Cog's server without Docker."""
