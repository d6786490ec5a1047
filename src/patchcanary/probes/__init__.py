"""Canaries and woodpeckers ("Fight Fire with Fire"): what they are, where they go and how they are judged."""
