"""Builds patchcanary-slim from the full package's source. A link would do, but for checkouts on Windows."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    """Takes the source and the licence from the repository, or from the copy of them that an sdist holds."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        root = here if (here / "src").is_dir() else here.parent
        source, licence = str(root / "src" / "patchcanary"), str(root / "LICENSE")
        if self.target_name == "sdist":
            build_data["force_include"] |= {source: "src/patchcanary", licence: "LICENSE"}
        else:
            build_data["force_include"][source] = "patchcanary"
            build_data["extra_metadata"][licence] = "LICENSE"
