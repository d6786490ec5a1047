"""Attacks on a detector and on its guard: a patch source, an objective and a rendering, on one training loop."""
