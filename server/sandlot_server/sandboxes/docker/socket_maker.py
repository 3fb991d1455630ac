"""Holds a sandbox's network, and hands the server sockets that belong to it. Ends when the server hangs up.

It runs in a container of its own, on the server's Python, so an image needs nothing for it.
"""

import socket
import sys

if __name__ == "__main__":
    server = socket.socket(socket.AF_UNIX)
    server.connect(sys.argv[1])
    while server.recv(1):
        with socket.socket() as made:
            socket.send_fds(server, [b"."], [made.fileno()])
