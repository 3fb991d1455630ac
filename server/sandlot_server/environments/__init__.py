"""From a repository to a ready workspace, and from a session's work back to a branch."""
