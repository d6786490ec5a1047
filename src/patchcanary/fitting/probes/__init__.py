"""Training the canaries and woodpeckers."""
