"""Checking many files."""

from patchcanary.scan.files import scan

__all__ = ["scan"]
