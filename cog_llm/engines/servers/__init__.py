"""Engines that are reached through a dialect of OpenAI's API, each in a file of its own."""
