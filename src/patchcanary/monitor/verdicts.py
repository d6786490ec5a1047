"""A camera frame's verdict. It also holds what earlier frames found, since not every frame examines every track."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from patchcanary.core.detections import Detections, probability
from patchcanary.core.verdict import Finding, Verdict
from patchcanary.guard.checks import REPAIR
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.monitor.camera import Camera
from patchcanary.monitor.incidents import LEAST_ALARM
from patchcanary.monitor.tracks import Track
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import as_box
from patchcanary.repair.fillers import Filler
from patchcanary.repair.removal import Removal

_MISSES_FORGIVEN = 2


def with_tracks(verdict: Verdict, camera: Camera, frame: Frame, alarmed: Collection[Track], filler: Filler) -> Verdict:
    """The verdict, with the tracks that are still hidden. Those that `alarmed` in this frame are in it already."""
    for track in camera.tracker.tracks:
        if track.case.dismissal:
            continue
        # One look that fails must not make a frame clean in the middle of an incident.
        is_hidden = track.case.is_hidden or (track.case.incident and track.case.misses < _MISSES_FORGIVEN)
        if track in alarmed or not track.suspect or not is_hidden or not track.case.latest:
            continue
        box, seen = camera.box_of(track), track.case.latest
        known = (verdict.detections + verdict.missed).only(frame.protected).boxes
        is_known = geometry.duplicates(box[None], known, overlap=frame.settings.overlaps.same).any()
        wearer = seen.sighting.with_boxes(box[None]) if len(seen.sighting) and not is_known else None
        if track.case.incident or seen.odds > 0:
            verdict = _with_alarm(verdict, track, Suspect.at(box, frame.settings.suspects), wearer, filler)
        elif wearer and seen.is_given_back:
            verdict = replace(verdict, missed=verdict.missed + wearer)
    return verdict


def _with_alarm(verdict: Verdict, track: Track, suspect: Suspect, wearer: Detections | None, filler: Filler) -> Verdict:
    score = probability(max(track.case.peak, LEAST_ALARM))
    finding = Finding(next(reversed(track.case.checks), REPAIR), score, as_box(suspect.patch.box))
    # This frame's own look may have given them back as missed, before their track's evidence was counted.
    just_missed = geometry.iou(verdict.missed.boxes, suspect.box[None])[:, 0] > 0.5
    restored = wearer or verdict.missed.where(just_missed)
    patches = verdict.removal.regions if isinstance(verdict.removal, Removal) else ()
    return replace(
        verdict,
        status="attacked",
        score=max(verdict.score or 0.0, score),
        findings=(*verdict.findings, finding),
        detections=verdict.detections + replace(restored, restored=np.ones(len(restored), bool)),
        missed=verdict.missed.where(~just_missed),
        removal=Removal([*patches, suspect.patch], filler) if REPAIR in verdict.checks else None,
    )
