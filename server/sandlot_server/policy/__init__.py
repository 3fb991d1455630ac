"""Permission rules: what a tool call would touch, and what a session's policies say to that."""
