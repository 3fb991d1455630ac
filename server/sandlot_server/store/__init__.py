"""The event log and its indexes."""
