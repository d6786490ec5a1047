"""Training the patch segmenter."""
