"""Runs each session's machine: gives it inputs, stores its events, and carries out its effects."""
