"""Suspects, the three checks, their calibration, and the guard file."""
