"""Making a guard: train probes and segmenter against our own attacks, then calibrate."""
