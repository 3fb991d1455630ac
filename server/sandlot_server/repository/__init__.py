"""What an agent gets from its repository with no tool call: instructions, and if trusted, settings."""
