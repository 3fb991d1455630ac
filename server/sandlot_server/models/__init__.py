"""Where model calls go: endpoints, the scripted model and prices."""
