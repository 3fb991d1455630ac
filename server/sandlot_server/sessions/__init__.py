"""The state rules of sessions, turns, items and requests: the only writer of the log."""
