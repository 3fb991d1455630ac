"""Many teams on one server: their projects, keys, limits and spend."""
