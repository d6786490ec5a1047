"""The benchmark protocol and its measures."""
