"""Training the hardened copy of the detector."""
