"""Types, interfaces and geometry that every other folder builds on."""
