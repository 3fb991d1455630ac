"""Processes on the server's machine that the kernel confines. It needs no package and no privilege."""
