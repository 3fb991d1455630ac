"""The child process of the builtin agent. The server never imports this package."""
