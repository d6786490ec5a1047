"""What one camera's frames show over time."""
