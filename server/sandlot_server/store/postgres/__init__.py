"""The store that replicas share: PostgreSQL, with the leases that say which replica works on what."""
