"""Looks at processes, any of which may end while it is looked at."""

from contextlib import suppress

import psutil


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants(pid=None):
    """Each living one, with the words of its command line. With no `pid`, those of this process."""
    found = {}
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found[process] = process.cmdline()
    return found


def naming(text, pid=None):
    """The descendants that have `text` in a word of their command line."""
    return [process for process, words in descendants(pid).items() if any(text in word for word in words)]
