"""A session's agent: starting its process, taking its output, and keeping its memory."""
