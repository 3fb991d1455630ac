"""One adapter for each agent: how to install and launch it, and how to translate it."""
