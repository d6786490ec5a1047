"""Attacks: a patch source, an objective and a rendering, on one training loop."""
