"""Run from the repository's root, one at a time: `.venv/bin/python -m benchmarks.NAME`."""
