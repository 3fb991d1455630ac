# Generated from ../_async/__init__.py by `make generate`: do not edit.
"""The client proper."""

from sandlot._sync.client import Client, connect, embedded, inside
from sandlot._sync.process import Process
from sandlot._sync.run import Run
from sandlot._sync.sandbox import Sandbox
from sandlot._sync.session import Session
from sandlot._target import Tls
from sandlot._tools import tool

__all__ = ["Client", "Process", "Run", "Sandbox", "Session", "Tls", "connect", "embedded", "inside", "tool"]
