"""How events get into the log: numbered, masked, cut to size and committed."""
