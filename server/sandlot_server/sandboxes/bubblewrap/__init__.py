"""Linux namespaces through bubblewrap: one network for the sandbox, and all else anew for each command."""
