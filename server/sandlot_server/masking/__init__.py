"""Keeps secret values out of events, logs and copies of an agent's memory."""
