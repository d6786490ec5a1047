"""Which of a frame's suspects are examined. Each source has its own limit, so that none gates another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from numpy.random import Generator
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.scenes import Scene
from patchcanary.guard.closeup import close_heats, heat_in
from patchcanary.guard.evidence import WARM, Inquiry
from patchcanary.guard.suspects import CandidateRule, Suspect, draw
from patchcanary.repair.finder import PatchFinder
from patchcanary.repair.regions import Region, find_regions

SURE_MASK, FAR_SURER = 0.6, 0.12
_MAX_MASKS, _MAX_GLANCED, _MAX_GIVEN = 3, 1, 4
_MIN_MASK_SIDE = 16
_ON_A_DETECTION = 0.85


@dataclass(frozen=True)
class Entry:
    """One suspect, and what its experiments need."""

    inquiry: Inquiry
    seed: int
    others: Sequence[Region]
    """Sure masks beside it: two patches on one wearer must both go."""
    waits: bool
    """It holds a sure mask, which goes first and will most likely settle the matter."""


@dataclass(frozen=True)
class Lineup:
    entries: Sequence[Entry]
    left_out: int


def masks_in(scene: Scene, heat: Tensor) -> list[Suspect]:
    return [
        Suspect.wearing(region, confidence, scene.shape)
        for region, confidence in find_regions(heat, scene.shape)
        if confidence > WARM and geometry.sizes(region.box).min() >= _MIN_MASK_SIDE
    ]


def line_up(
    scene: Scene,
    protected: Sequence[int],
    rule: CandidateRule,
    heat: Tensor,
    glanced: Sequence[Suspect],
    given: Tensor,
    rng: Generator,
) -> Lineup:
    # A stream each, so that a source draws the same whichever others there are.
    mask_rng, box_rng = rng.spawn(2)
    seen = scene.detections.only(protected).boxes
    # A faint mask on an object that is detected hides nothing. A sure one may be on someone in front of it.
    masks = [
        it
        for it in masks_in(scene, heat)
        if it.weight > SURE_MASK or not geometry.ioa(it.patch.box[None], seen).gt(_ON_A_DETECTION).any()
    ]
    boxes, count = list[Suspect](), len(masks)
    for source, limit in (
        (rule.find(scene, protected), rule.limit),
        ([Suspect.at(box, 1) for box in given[~geometry.explained(given, seen)]] if len(given) else [], _MAX_GIVEN),
        (glanced, _MAX_GLANCED),
    ):
        taken = geometry.stack(it.box for it in boxes)
        new = [it for it in source if not boxes or not geometry.iou(it.box[None], taken).ge(0.5).any()]
        boxes, count = boxes + draw(new, limit, box_rng), count + len(new)
    chosen, sure = draw(masks, _MAX_MASKS, mask_rng), [it for it in masks if it.weight > SURE_MASK][: 2 * _MAX_MASKS]
    leading = geometry.stack(it.patch.box for it in chosen if it.weight > SURE_MASK)

    def entry(suspect: Suspect, stream: Generator) -> Entry:
        waits = bool(len(leading) and not suspect.from_mask and is_at(suspect, leading))
        # A busy hat must not get the credit for the filling of the patch below it.
        ceiling = suspect.weight + FAR_SURER if suspect.from_mask else 1
        others = [it.patch for it in sure if it is not suspect and it.weight <= ceiling]
        return Entry(_inquiry(suspect, scene, seen, heat), int(stream.integers(2**63)), others, waits)

    entries = [entry(it, mask_rng) for it in chosen] + [entry(it, box_rng) for it in boxes]
    return Lineup(entries, count - len(entries))


def is_at(suspect: Suspect, patches: Tensor) -> bool:
    """Whether the suspect seems to wear one of these (N, 4) patches."""
    worn = geometry.ioa(patches, suspect.box[None])[:, 0] >= 0.6
    return bool((worn | (geometry.ioa(suspect.patch.box[None], patches)[0] >= 0.6)).any())


def _inquiry(suspect: Suspect, scene: Scene, seen: Tensor, heat: Tensor) -> Inquiry:
    covered = float(geometry.ioa(suspect.patch.box[None], seen).max()) if len(seen) else 0.0
    return Inquiry(suspect, heat_in(heat, suspect.patch, scene.shape[0]), 1 - covered)


def seen_closer(lineup: Lineup, scene: Scene, finder: PatchFinder) -> Lineup:
    entries = lineup.entries
    heats = close_heats(finder, scene.pixels, [it.inquiry.suspect.patch for it in entries], [it.seed for it in entries])
    closer = [
        replace(it, inquiry=replace(it.inquiry, close_heat=heat)) for it, heat in zip(entries, heats, strict=True)
    ]
    return replace(lineup, entries=closer)
