"""Fitting a patch to a single photo."""
