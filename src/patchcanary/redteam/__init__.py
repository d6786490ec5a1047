"""The `attack` commands: train a patch against your own detector, and put it on photos."""
