"""Installs agents on demand, into a folder that several servers may share."""

from sandlot_server.agents.install.installer import Installer, Program
from sandlot_server.agents.install.machine import release_of, with_release
from sandlot_server.agents.install.steps import Progress

__all__ = ["Installer", "Program", "Progress", "release_of", "with_release"]
