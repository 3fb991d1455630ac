"""Docker or podman on the server's machine: a container for each command, all in the sandbox's one network.

An exec in one long-lived container could have neither mounts of its own nor a sure end to all that it starts.
"""
