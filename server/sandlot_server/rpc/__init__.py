"""The gRPC surface: authenticate, call the core, map the error."""
