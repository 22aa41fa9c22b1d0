"""Readers that give the rows of an input one at a time, and refuse what is ambiguous."""
