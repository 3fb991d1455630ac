"""Loopback stand-ins for the vendors of sandboxes. Each vendor's real SDK talks to one.

They really run the commands, on this machine and with no isolation, and they keep each vendor's states and
timers as its SDK describes them. So they prove our calls, not the vendor's service.
"""

import importlib

VENDORS = ("e2b", "daytona", "boxd", "vercel", "freestyle", "kubernetes")


def stand_in(name):
    """A context manager."""
    return importlib.import_module(f"{__name__}.{name}").StandIn().serving()
