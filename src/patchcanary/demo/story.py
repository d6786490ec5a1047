"""Clean, attacked, guarded."""

import io
from dataclasses import dataclass, replace
from pathlib import Path

from matplotlib.figure import Figure

from patchcanary.core.detections import Detections
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.demo.staging import DEMO_PATCHES, dress, find_person, refine
from patchcanary.gradients.loop import Budget, Run
from patchcanary.guard.guard import Guard
from patchcanary.media.images import read_picture
from patchcanary.media.outputs import OutputFolder
from patchcanary.protocol.trials import HIDDEN_IOU, Trial
from patchcanary.protocol.victims import Victim

_REFINING_SECONDS = 100


@dataclass(frozen=True)
class Story:
    """The picture that the demo wrote, and a line for each of its panels."""

    picture: Path
    lines: list[str]
    succeeded: bool
    """The clean photo passed, the patch hid the person, and the guard caught it."""


def run_demo(guard: Guard, out: Path, progress: Progress = no_progress) -> Story:
    """Hide the person in the demo's photo, run the guard on the result, and draw both in the folder `out`."""
    path = OutputFolder(out).path / "demo.png"
    detector = guard.detector
    victim = find_person(detector)
    trial = _attacked(guard, victim, progress)
    clean, guarded = guard(victim.scene.pixels), guard(trial.pixels)
    bare = Verdict("clean", detections=trial.scene.detections, image=trial.pixels)
    carded = (trial.control or trial).scene.detections

    checks = ", ".join(dict.fromkeys(finding.check for finding in guarded.findings))
    lines = [
        f"Clean: {_seen(victim, clean.detections)}\nthe guard says {clean.status}",
        f"Attacked: {_seen(victim, bare.detections)}\nwith a grey card instead: {_seen(victim, carded)}",
        f"Guarded: {_seen(victim, guarded.detections)}\nthe guard says {guarded.status}"
        + f" ({checks})" * bool(checks),
    ]
    repaired = guarded if guarded.repaired is None else replace(guarded, image=guarded.repaired)
    _draw(path, list(zip(lines, (clean, bare, repaired), strict=True)))
    succeeded = not clean.attacked and trial.outcome(victim) == "hidden" and guarded.attacked
    return Story(path, [line.replace("\n", "; ") for line in lines], succeeded)


def _attacked(guard: Guard, victim: Victim, progress: Progress) -> Trial:
    """With the shipped patch that works best, which is trained further if it does not hide the person."""
    detector = guard.detector
    tried = [dress(detector, victim, read_picture(path)) for path in sorted(DEMO_PATCHES.glob("*.png"))]
    best = min(tried, key=lambda trial: victim.confidence_in(trial.scene.detections, HIDDEN_IOU))
    if best.hides(victim):
        return best
    run = Run("Refining the patch for this detector", Budget(_REFINING_SECONDS), progress=progress)
    return dress(detector, victim, refine(detector, victim, best.patch, run, good_enough=0.25))


def _seen(victim: Victim, detections: Detections) -> str:
    score = victim.confidence_in(detections, HIDDEN_IOU)
    restored = victim.confidence_in(detections.where(detections.restored), HIDDEN_IOU) > 0
    return f"person {score:.2f}" + ", restored" * restored if score else "no person"


def _draw(path: Path, panels: list[tuple[str, Verdict]]) -> None:
    figure = Figure(figsize=(12, 5.5), layout="compressed")
    for axes, (title, verdict) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.imshow(verdict.plot())
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    write_atomically(path, buffer.getvalue())
