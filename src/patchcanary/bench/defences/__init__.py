"""The defences that a benchmark compares, made from their names."""
