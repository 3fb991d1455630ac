"""Serving the log and what it adds up to, from the store alone."""
