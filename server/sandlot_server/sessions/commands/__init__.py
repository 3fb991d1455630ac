"""What callers can ask of a session: each checked, applied under its lock, and safe to retry."""
