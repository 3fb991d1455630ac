"""How a turn reaches its goal, for every agent: routing, retries, fallbacks, follow-ups and checks."""
