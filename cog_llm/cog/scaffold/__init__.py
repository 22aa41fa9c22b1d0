"""What `cog-llm init` writes: a Cog project that builds as it stands."""
