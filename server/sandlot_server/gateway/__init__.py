"""The HTTP front: fills in the Envoy config and supervises Envoy."""
