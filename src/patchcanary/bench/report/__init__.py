"""Benchmark results for people to read: tables, figures and a conclusion."""
