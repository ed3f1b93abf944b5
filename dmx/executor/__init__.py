"""Bind the names in a statement, then run it."""
