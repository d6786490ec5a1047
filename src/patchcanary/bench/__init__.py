"""Attacks against defences, by the benchmark protocol."""
