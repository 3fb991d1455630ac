"""Whole sessions: fork, export and import."""
