"""The Sandlot server. Its interface is the API, the command line and the config file."""
