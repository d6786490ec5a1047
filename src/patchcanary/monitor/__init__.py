"""A guard for cameras: motion, tracks, a budget of experiments, and incidents."""
