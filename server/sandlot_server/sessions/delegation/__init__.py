"""Lets an agent hand tasks to child sessions, which may be of other agents."""
