"""Finding a patch and taking it out: segmenter, shape completion, fillers."""
