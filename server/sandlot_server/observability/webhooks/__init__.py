"""Signed HTTP calls for events that somebody waits for, each delivered at least once."""
