"""Attacked video clips: who wears the patch, where they are in each frame, and whether the attack counts."""
