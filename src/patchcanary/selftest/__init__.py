"""Proof on a user's own clip: what the guard catches there, what it raises falsely, and what it costs."""
