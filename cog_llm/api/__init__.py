"""The pipeline behind each protocol that clients speak."""
