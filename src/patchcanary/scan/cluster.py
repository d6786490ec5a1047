"""`scan` on Ray Data, for archives that are too large for one machine."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from patchcanary.guard.guard import Guard
from patchcanary.media.sources import Source, find_sources
from patchcanary.scan.files import scan_sources
from patchcanary.scan.ray_session import ray_session

_FILES_IN_A_TASK = 16


class _Worker:
    def __init__(self, make_guard: Callable[[], Guard], folder: str) -> None:
        # So that relative names mean what they do where the command was given.
        if Path(folder).is_dir():
            os.chdir(folder)
        self.guard = make_guard()

    def __call__(self, row: dict[str, Any]) -> list[dict[str, str]]:
        sources = [Source(Path(path), error) for path, error in json.loads(row["sources"])]
        return [{"line": json.dumps(verdict.to_dict())} for verdict in scan_sources(self.guard, sources)]


def scan_on_ray(
    make_guard: Callable[[], Guard], names: Iterable[str | Path], address: str = "local"
) -> Iterator[dict[str, Any]]:
    """The lines of `scan`, in its order. Every worker must see the files, and the models, under the same paths."""
    tasks: list[list[Source]] = []
    for source in find_sources(names):
        if not tasks or source.is_video or tasks[-1][-1].is_video or len(tasks[-1]) == _FILES_IN_A_TASK:
            tasks.append([])
        tasks[-1].append(source)
    rows = [{"sources": json.dumps([(str(it.path), it.error) for it in task])} for task in tasks]
    with ray_session(address) as ray:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        workers = max(min(int(ray.cluster_resources().get("CPU", 1)), len(rows)), 1)
        lines = ray.data.from_items(rows, override_num_blocks=len(rows)).flat_map(
            _Worker,
            fn_constructor_args=(make_guard, str(Path.cwd())),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers),
            num_cpus=1,
        )
        yield from (json.loads(row["line"]) for row in lines.iter_rows())
