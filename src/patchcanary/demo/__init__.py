"""The first run: hide a person, catch the patch, draw it."""

from patchcanary.demo.story import Story, run_demo

__all__ = ["Story", "run_demo"]
