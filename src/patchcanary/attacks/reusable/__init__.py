"""Training a patch that works on many people: the papers' methods, on one training loop."""
