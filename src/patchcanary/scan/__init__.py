"""Checking many files."""

from patchcanary.scan.files import exit_status, scan

__all__ = ["exit_status", "scan"]
