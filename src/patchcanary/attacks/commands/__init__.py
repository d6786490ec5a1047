"""The work behind the `attack` commands: from files to files, with a count of how often the patch works."""
