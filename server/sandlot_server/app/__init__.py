"""Puts a server together: its data folder, its store, retention, and its part among replicas."""
