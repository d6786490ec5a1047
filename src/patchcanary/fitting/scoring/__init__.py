"""Fitting what turns evidence into verdicts: the scoring, the thresholds and the sequential test."""
