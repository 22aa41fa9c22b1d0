"""Fitting a chat to a template, so that none of it is dropped or refused."""
