"""Running one turn, from its prompt to its one end."""
