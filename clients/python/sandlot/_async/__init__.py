"""The client proper."""

from sandlot._async.client import Client, connect, embedded, inside
from sandlot._async.process import Process
from sandlot._async.run import Run
from sandlot._async.sandbox import Sandbox
from sandlot._async.session import Session
from sandlot._target import Tls
from sandlot._tools import tool

__all__ = ["Client", "Process", "Run", "Sandbox", "Session", "Tls", "connect", "embedded", "inside", "tool"]
