"""What a session did to its workspace, and how that is taken back."""
