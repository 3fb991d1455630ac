"""Every rule of a session, as a state machine with no I/O, clock or randomness. Start at `step.py`."""
