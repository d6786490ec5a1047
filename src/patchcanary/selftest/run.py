"""The selftest from start to end."""

from pathlib import Path

import numpy as np

from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.wording import counted
from patchcanary.guard.guard import Guard
from patchcanary.ops.pixels import Shape
from patchcanary.selftest import figures
from patchcanary.selftest.attacking import Attacker
from patchcanary.selftest.footage import Footage, best_stretches, watch_clip
from patchcanary.selftest.report import prepare_folder, write_report
from patchcanary.selftest.results import Clean, Results, Setup
from patchcanary.selftest.timing import Deadline
from patchcanary.selftest.wearers import drawn_walks, in_turn, real_walks

_WATCHING_SHARE, _SEARCHING_SHARE, _FOLLOWING_SHARE = 0.25, 0.05, 0.1
_LEAST_ATTACKING_SHARE = 0.5
"""Of the time. Attacks also get what the stages before them leave."""


def run_selftest(
    guard: Guard, clip: Path, out: Path, *, minutes: float = 3.5, progress: Progress = no_progress
) -> Results:
    """Test the guard on a video that holds no attack, and write `report.html` and `selftest.json` into `out`.

    It takes about `minutes`, and longer for a long clip, which is watched to its end if the machine keeps up with it.
    """
    prepare_folder(out)
    footage, seconds, seed = Footage(clip), 60 * minutes, guard.seed or 0
    whole = Deadline(seconds)
    watched = watch_clip(guard, footage, _WATCHING_SHARE * seconds, progress)

    stretches = best_stretches(guard, footage, Deadline(_SEARCHING_SHARE * seconds), progress)
    real = real_walks(guard, stretches, Deadline(_FOLLOWING_SHARE * seconds), progress)
    walks = in_turn(real, drawn_walks(guard, stretches, np.random.default_rng(seed)))
    attacker = Attacker(guard, walks, Deadline(max(whole.left, _LEAST_ATTACKING_SHARE * seconds)), progress, seed)
    attacker.run()

    attempts = list(attacker.attempts.values())
    results = Results(
        setup=_setup(guard, clip, watched.shape),
        attacks=figures.sum_up(attempts),
        sizes=figures.by_size(attempts),
        smallest_protected=figures.smallest_protected(attempts, watched.shape[0]),
        clean=watched.clean,
        speed=figures.speed_of(watched.seconds_per_check, attacker.seconds_per_check),
        training=attacker.training,
        notes=[*_notes(guard, watched.clean, has_wearers=bool(walks)), *attacker.notes],
        attempts=attempts,
    )
    write_report(results, out)
    return results


def _setup(guard: Guard, clip: Path, shape: Shape) -> Setup:
    detector = guard.detector
    return Setup(
        clip=clip.name.encode(errors="replace").decode(),
        height=shape[0],
        width=shape[1],
        detector=detector.name,
        runtime=detector.runtime,
        device=detector.device,
        size=detector.size,
        confidence=detector.confidence,
        protect=list(dict.fromkeys(detector.class_names[it] for it in guard.protected)),
        checks=list(guard.checks),
        calibrated=guard.calibrated,
    )


def _notes(guard: Guard, clean: Clean, has_wearers: bool) -> list[str]:
    notes = []
    if not has_wearers:
        notes.append("Nothing of a protected class stays in view for 2.5 seconds: give a clip in which something does.")
    if clean.damaged_frames:
        notes.append(f"The clip is damaged: {counted(clean.damaged_frames, 'frame')} could not be used.")
    if not guard.calibrated:
        notes.append("This guard was not calibrated for this detector and these settings: patchcanary fit does that.")
    return notes
