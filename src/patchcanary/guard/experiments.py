"""Experiments: a changed window of the frame, the model to show it to, and how to read that model's answer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from patchcanary.core.detections import Detections, Predictions
from patchcanary.detectors.base import Detector
from patchcanary.guard.hardened import HardenedCopy
from patchcanary.guard.repainting import Repainting, Way, covered
from patchcanary.guard.settings import CANARY, WOODPECKER
from patchcanary.guard.suspects import Frame, Sightings, Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Window, paste
from patchcanary.probes import Bank, presence
from patchcanary.repair.fillers import Filler

SEARCH, COVER, LOOK, PLAIN = "search", "cover", "look", "plain"
"""The kinds of rescaled view: the copy without and with a cover, a second look, and that look's control."""
COPY, CONTROL, REPAINT, FILL = "copy", "control", "repaint", "fill"
"""The kinds that share one window at the detector's own scale."""


@dataclass(frozen=True)
class Outcome:
    """What one experiment showed. Boxes are in the scene's pixels."""

    kind: str
    """One of the kinds above, `canary` or `woodpecker`."""
    value: float
    """A canary's lost log-odds; otherwise the score of the sighting, or 0."""
    place: Floats
    """The (4,) box of the probe, or of the patch."""
    sighting: Detections = field(default_factory=Detections.none)
    """The undetected protected object that wears the patch, if the experiment brought one out."""
    dressed: float = -np.inf
    """The hardened copy's log-odds that this object wears an attack."""
    disproved: frozenset[int] = frozenset()
    """The classes that the repaired wearer does not show. A detection of one on them is the patch's doing."""


@dataclass(frozen=True)
class Experiment:
    """An (H, W, 3) window, and the function that reads its predictions. It is for the detector, or for its `copy`."""

    image: Pixels
    read: Callable[[Predictions], Outcome]
    copy: Detector | None = None


def run(detector: Detector, experiments: Sequence[Experiment]) -> list[Outcome]:
    """The outcome of each experiment, from shared batches."""
    images: dict[Detector, list[Pixels]] = defaultdict(list)
    for experiment in experiments:
        images[experiment.copy or detector].append(experiment.image)
    answers = {model: iter(model.on_windows(windows)) for model, windows in images.items()}
    return [experiment.read(next(answers[experiment.copy or detector])) for experiment in experiments]


def ask_copy(kind: str, frame: Frame, suspect: Suspect, window: Window, copy: HardenedCopy) -> Experiment:
    """Does the hardened copy see a protected object, and does it take that one to be dressed in an attack?

    For the kind `COVER`, the body is covered first, so the copy must go by what no garment hides.
    """

    def read(answer: Predictions) -> Outcome:
        sightings = Sightings.read(frame, window, answer, copy.hardening.dressed_class)
        return sighted(kind, frame, suspect, sightings, window)

    view = frame.scene.cut(window)
    return Experiment(covered(view, window.from_frame(suspect.box)) if kind == COVER else view, read, copy.detector)


def control(kind: str, frame: Frame, suspect: Suspect, window: Window) -> Experiment:
    """What does the detector see in the window as it is? Only what a repainting gains over this is its own doing."""
    return _shown(kind, frame, suspect, window, frame.scene.cut(window))


def repainted(kind: str, frame: Frame, suspect: Suspect, window: Window, way: Way) -> Experiment:
    """Is a protected object seen once the texture is off its body?"""
    view = frame.scene.cut(window)
    repainting = Repainting.draw(way, suspect, window, view, frame.settings.looks, frame.rng)
    return _shown(kind, frame, suspect, window, repainting.apply(view))


def filled(kind: str, frame: Frame, suspect: Suspect, window: Window, filler: Filler) -> Experiment:
    """Is it seen once the patch is filled? Sure masks beside it are filled too: a wearer may have two patches."""
    image = frame.scene.cut(window)
    for mask in frame.masks_beside(suspect.patch):
        if mask.probability > frame.settings.masks.sure and geometry.ioa(mask.box[None], suspect.box[None]) > 0:
            image = filler(image, mask.seen_in(window))
    return _shown(kind, frame, suspect, window, filler(image, suspect.patch.seen_in(window)))


def canary(frame: Frame, suspect: Suspect, bank: Bank) -> Experiment:
    """Is a fragile object from the bank still seen, at its own place, when it lies on the suspect?"""
    [probe] = bank.draw_canaries(1, frame.rng, avoid={seen.label for seen in frame.scene.detections})
    window, place = bank.canary_framing.stage(suspect.box, frame.scene.shape, frame.rng)
    class_id = frame.scene.detections.class_names.index(probe.label)

    def read(answer: Predictions) -> Outcome:
        odds = presence(answer.boxes, answer.scores[:, class_id], place)
        loss = -float(odds.max(initial=-frame.settings.causes.canary_loss[1]))
        return Outcome(CANARY, loss, geometry.clip(window.to_frame(place), *frame.scene.shape))

    return Experiment(paste(frame.scene.cut(window), probe.picture, place), read)


def woodpecker(frame: Frame, suspect: Suspect, bank: Bank) -> Experiment:
    """Does a protected object appear once a repairing patch from the bank lies on the suspect?"""
    picture = bank.draw_woodpecker(frame.rng)
    window, place = bank.woodpecker_framing.stage(suspect.box, frame.scene.shape, frame.rng)
    probed = replace(suspect, patch=suspect.patch.with_box(window.to_frame(place)))
    return Experiment(
        paste(frame.scene.cut(window), picture, place),
        lambda answer: sighted(WOODPECKER, frame, probed, Sightings.read(frame, window, answer), window),
    )


def sighted(kind: str, frame: Frame, suspect: Suspect, sightings: Sightings, window: Window | None = None) -> Outcome:
    """The best of the sightings, in a window or the whole frame, that is undetected and wears the suspect's patch."""
    overlaps, found = frame.settings.overlaps, sightings.objects
    place = geometry.clip(suspect.patch.box, *frame.scene.shape)
    wears_patch = geometry.ioa(place[None], found.boxes)[0] >= overlaps.worn
    lies_in_patch = geometry.ioa(found.boxes, place[None])[:, 0] > overlaps.largest_patch
    rows = np.flatnonzero(wears_patch & ~lies_in_patch)
    if len(rows):
        rows = rows[~_already_seen(frame, suspect, found.boxes[rows], window)]
    if not len(rows):
        return Outcome(kind, 0.0, place)
    boxes, scores = found.boxes[rows], found.scores[rows]
    # With a patch across the waist, the upper half of a person often outscores the whole.
    best = scores.argmax()
    holds_best = geometry.ioa(boxes[best][None], boxes)[0] >= overlaps.largest_patch
    is_much_larger = geometry.areas(boxes) * overlaps.part > geometry.areas(boxes[best])
    wholes = holds_best & is_much_larger & (scores >= frame.settings.looks.whole_share * scores[best])
    chosen = (scores * wholes).argmax() if wholes.any() else best
    sighting = found.where(rows[[best]]).with_boxes(boxes[[chosen]])
    return Outcome(kind, float(scores[best]), place, sighting, float(sightings.dressed[rows[best]]))


def _shown(kind: str, frame: Frame, suspect: Suspect, window: Window, image: Pixels) -> Experiment:
    """The experiment that shows the detector this version of a window."""

    def read(answer: Predictions) -> Outcome:
        outcome = sighted(kind, frame, suspect, Sightings.read(frame, window, answer), window)
        if kind in (CONTROL, PLAIN) or not len(outcome.sighting):
            return outcome
        return replace(outcome, disproved=_disproved(frame, outcome, window, answer))

    return Experiment(image, read)


def _already_seen(frame: Frame, suspect: Suspect, boxes: Floats, window: Window | None) -> np.ndarray:
    """(N,): which of a window's boxes the frame's own detections account for."""
    overlaps = frame.settings.overlaps
    seen = frame.seen if window is None else frame.seen.clip(window.box[[0, 1, 0, 1]], window.box[[2, 3, 2, 3]])
    overlap = geometry.iou(boxes, seen)
    partly = (overlap >= overlaps.partly_seen) & (overlaps.part <= geometry.ioa(seen, boxes).T)
    accounted = (overlap >= overlaps.same) | partly
    # Inside a detection there are mostly its own parts. Only a sure mask suggests someone else in front of it.
    if suspect.patch.probability <= frame.settings.masks.sure:
        accounted |= geometry.ioa(boxes, seen) >= overlaps.part
    return accounted.any(1)


def on_wearer(frame: Frame, boxes: Floats, wearer: Floats, patch: Floats) -> np.ndarray:
    """(N,): which of the (N, 4) boxes have the place of the wearer's (4,) box, or lie in that of their patch."""
    overlaps = frame.settings.overlaps
    in_place = geometry.iou(boxes, wearer[None])[:, 0] >= overlaps.same
    return in_place | (geometry.ioa(boxes, patch[None])[:, 0] >= overlaps.part)


def _disproved(frame: Frame, outcome: Outcome, window: Window, answer: Predictions) -> frozenset[int]:
    """The classes of which the repair left no trace on the wearer. A real chair leaves one.

    Classes that this frame does not show count too, since a patch's wrong class changes from frame to frame.
    """
    traces = answer.above(frame.settings.causes.trace * outcome.value)
    boxes, wearer = window.to_frame(traces.boxes), outcome.sighting.boxes[0]
    scores = traces.scores * on_wearer(frame, boxes, wearer, outcome.place)[:, None]
    # The wearer is no trace of the little people in their patch.
    is_wearer = geometry.ioa(boxes, outcome.place[None])[:, 0] < frame.settings.overlaps.part
    scores[np.ix_(is_wearer, frame.protected)] = 0
    return frozenset(np.flatnonzero(scores.max(0, initial=0) < frame.settings.causes.trace * outcome.value).tolist())
