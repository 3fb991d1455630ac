"""Keeps a sandbox from leaving behind what would run outside it unseen: git's hooks and config, above all."""

from sandlot_server.workspaces.guard.watching import Guard

__all__ = ["Guard"]
