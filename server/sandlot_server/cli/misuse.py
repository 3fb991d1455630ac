class Misuse(Exception):
    """The command line is wrong."""
