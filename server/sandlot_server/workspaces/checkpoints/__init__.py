"""Copies of a workspace's files, in a git repository of the server's own. The user's `.git` is only read."""
