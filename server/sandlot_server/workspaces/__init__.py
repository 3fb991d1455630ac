"""The records and lifetimes of sandboxes, and the work done in them."""
