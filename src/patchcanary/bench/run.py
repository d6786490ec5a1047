"""Running a plan: on photos or on a camera, for protection or for speed."""

from pathlib import Path
from typing import Any

from patchcanary.bench.camera.run import run_camera
from patchcanary.bench.photos.run import run_photos
from patchcanary.bench.plan import BenchPlan, Load
from patchcanary.bench.preparing import require_disjoint
from patchcanary.bench.speed import run_speed
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress

_ONLY_ON_A_CAMERA = ("cutouts", "clips")
_ONLY_ON_PHOTOS = (
    "attacks",
    "paired",
    "labels",
    "canaries",
    "woodpeckers",
    "tracks",
    "areas",
    "pieces",
    "shapes",
)


def run_bench(
    plan: BenchPlan,
    load: Load,
    out: Path,
    progress: Progress = no_progress,
    *,
    speed: bool = False,
    ray: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Write every output into `out`, and return what `results.json` holds."""
    if ignored := [key for key in (_ONLY_ON_PHOTOS if plan.camera else _ONLY_ON_A_CAMERA) if getattr(plan, key)]:
        raise PatchcanaryError(f"{ignored[0]} would do nothing {'with' if plan.camera else 'without'} --camera")
    if plan.camera and (ray or workers):
        raise PatchcanaryError("--camera runs in one process: leave out --ray and --workers")
    require_disjoint(plan.train, [*plan.test, *plan.clean])
    if speed:
        return run_speed(plan, load, out, progress)
    if plan.cutouts and not plan.patches:
        raise PatchcanaryError("the cut-outs have nothing to wear: give --patch, such as --patch shipped")
    if plan.camera and not plan.patches:  # With no attack, the videos are clean footage.
        plan = plan.model_copy(update={"test": [], "clean": [*plan.test, *plan.clean]})
    if plan.camera:
        return run_camera(plan, load, out, progress)
    return run_photos(plan, load, out, progress, ray=ray, workers=workers)
