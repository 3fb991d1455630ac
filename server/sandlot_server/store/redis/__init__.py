"""A store in Redis or Valkey, for one server."""
