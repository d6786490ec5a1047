"""The types that every part passes around, and the errors."""
