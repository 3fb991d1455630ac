"""What the providers that run on the server's own machine share."""
