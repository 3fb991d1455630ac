"""Copies of a workspace's files, in a git repository of Sandlot's own. The user's `.git` is only read.

This code runs where the files are: in the server for a local sandbox, and in the helper for a remote one. So
it blocks, and imports only the standard library and what `remote/bundle.py` packs.
"""
