"""Checks what callers and profiles ask for, and fills in the defaults."""
