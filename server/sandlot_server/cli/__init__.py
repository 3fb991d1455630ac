"""The `sandlot` command. All but `serve` go through the Python client."""
