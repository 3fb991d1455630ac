"""The Sandbox contract, and one module for each provider."""
