"""Boxes, windows and pixels: geometry that needs no model."""
