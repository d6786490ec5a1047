"""Objectives for an attacker who knows the defence, or can query it."""
