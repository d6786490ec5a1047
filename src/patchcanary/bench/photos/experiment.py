"""What is tested on photos with one detector: the photos, their labels and attacked copies, attacks and defences."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from patchcanary.bench.defences.registry import OUTSIDE, named_defences
from patchcanary.bench.plan import PER_IMAGE, TRAINED, as_text, named_paths, read_patches
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.statistics import Label
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.names import COCO
from patchcanary.gradients.loop import digest
from patchcanary.guard.guard import Guard
from patchcanary.guard.settings import CHECKS, REPAIR
from patchcanary.media.images import read_picture
from patchcanary.media.labels import LabelReader, composed, plain_name
from patchcanary.media.sources import Photo, files_in, load_photos
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, fitted_shape, paste, shape_of

CENTRED, SMALL = "centred", "small victims"
CONDITIONS = "off-centre", "garment", "monochrome", "far", "crowd", "two-wearers", "decoy"

CLEAN, NO_VICTIM, CARD, PICTURE = HARMLESS = "clean", "no victim", "grey card", "harmless picture"
"""The kinds of image that hold no attack. Each further clean set is a kind too."""

_SUFFIX_START = re.compile(r"(?=[\W_])|(?<=\d)(?=\D)|$")
"""Where a suffix may start, so that `1` is the partner of `1_adv` and `1adv` but not of `10`."""
_ROUNDING = 1.5
"""Pixels by which a side may be off after scaling."""
_SAME_VIEW = 20
"""The most that the median pixel of an attacked copy differs from the clean photo's, out of 255."""

log = logging.getLogger(__name__)


class Experiment:
    """The photos, attacks and defences of one detector. Making it trains whatever is missing.

    `guards` and `defences` are keyed by `CENTRED`, and by each condition with another confidence. `attacks` holds the
    patches that each attack's row pools. `photos` are the test photos, and then those of each further clean set.
    """

    def __init__(self, prepare: Preparation) -> None:
        plan = self.plan = prepare.plan
        self.out = prepare.out
        if unknown := [name for name in plan.conditions if name not in (*CONDITIONS, *plan.confidences)]:
            choices = ", ".join([*CONDITIONS, "confidence-0.5"])
            raise PatchcanaryError(f"there is no condition {unknown[0]!r} for photos: choose from {choices}")
        self.patches, self.attacks = read_patches(plan.patches, taken=(*HARMLESS, *PER_IMAGE))
        self.pixels_shown = 0
        self.guards = self._load_guards(prepare)
        self.guard = self.guards[CENTRED]
        self.detector, self.protected = self.guard.detector, self.guard.protected
        self.key = digest((prepare.hashes.detector, self.detector.size, self.detector.confidence, [*self.protected]))
        self._read_photos()
        prepare = replace(prepare, detector=self.detector)
        parts = [*CHECKS, "canary,woodpecker", "grey-square"] if self.guard.checks == CHECKS else []
        names = (plan.defences or ["guard", *parts]) + [OUTSIDE] * bool(plan.canaries or plan.woodpeckers)
        self.defences = {level: named_defences(names, guard, prepare) for level, guard in self.guards.items()}
        needs_an_attack = plan.test and plan.train and not (plan.attacks or plan.patches or plan.paired)
        for method in ["advpatch"] if needs_an_attack else [name for name in plan.attacks if name in TRAINED]:
            name = f"{method} (trained)" if method in self.patches else method
            self.patches[name], self.attacks[name] = read_picture(prepare.patch(method, self.protected)), [name]
        self.attacks |= {name: [name] for name in (*self.paired, *plan.attacks) if name in (*self.paired, *PER_IMAGE)}

    def _load_guards(self, prepare: Preparation) -> dict[str, Guard]:
        """The guard at each confidence. Their detectors add the pixels of every pass to `pixels_shown`."""

        def counting(method: Callable[..., Any]) -> Callable[..., Any]:
            def counted(images: Any, *rest: Any) -> Any:
                self.pixels_shown += int(np.prod(images.shape)) // 3
                return method(images, *rest)

            return counted

        plan, file, guards, detector = self.plan, prepare.guard_file(), {}, prepare.detector.with_settings()
        for method in ("predict", "infer", "infer_above"):
            setattr(detector, method, counting(getattr(prepare.detector, method)))
        for level, confidence in {CENTRED: None, **plan.confidences}.items():
            guard = Guard.load(
                detector.with_settings(confidence=confidence), file, protect=plan.protect, filler=plan.filler
            )
            if plan.salient:
                examiner = replace(guard.examiner, protected=range(len(detector.class_names)))
                guard = Guard(examiner, guard.calibration, checks=REPAIR)
            guards[level] = guard
        return guards

    def _read_photos(self) -> None:
        plan, detector = self.plan, self.detector
        self.test = load_photos(plan.test, detector.resize, plan.max_photos)
        self.photos, self.clean_set_of = list(self.test), dict[int, str]()
        for name in dict.fromkeys(plan.clean):
            for photo in load_photos([name], detector.resize, plan.max_photos):
                self.clean_set_of[len(self.photos)] = as_text(f"{name} (clean set)")
                self.photos.append(photo)
        # YOLO files count COCO's classes from 0 to 79, where DETR and torchvision leave gaps.
        numbered = COCO if set(COCO) <= set(detector.class_names) else detector.class_names
        reader = LabelReader(Path(plan.labels) if plan.labels else None, numbered)
        self.labels = [self._labels_of(photo, reader) for photo in self.photos]
        self.labelled = sum(labels is not None for labels in self.labels[: len(self.test)])
        if plan.labels and not self.labelled:
            raise PatchcanaryError(f"{plan.labels} has labels for none of the test photos: their names must match")
        self.paired = {
            as_text(f"{name} (paired)"): pair_up(files_in([folder]), files_in(plan.test))
            for name, folder in named_paths(plan.paired)
        }

    def _labels_of(self, photo: Photo, reader: LabelReader) -> list[Label] | None:
        """The photo's labelled objects of the protected classes, in its pixels, or None if nobody labelled it."""
        if photo.source.is_video or (labels := reader.of(photo.source.path, photo.source_shape)) is None:
            return None
        names = {plain_name(name): name for name in (self.detector.class_names[number] for number in self.protected)}
        frame = np.array(shape_of(photo.pixels)[::-1] * 2)
        return [
            (names[label.name], (label.box * frame).tolist(), label.is_crowd) for label in labels if label.name in names
        ]


def pair_up(attacked: Sequence[Path], test: Sequence[Path]) -> dict[Path, Path]:
    """The attacked copy of each test photo that has one. It has the photo's name, with or without a suffix.

    >>> pairs = pair_up([Path("1_adv.png"), Path("10_adv.png")], [Path("10.jpg"), Path("1.jpg")])
    >>> {photo.name: copy.name for photo, copy in pairs.items()}
    {'1.jpg': '1_adv.png', '10.jpg': '10_adv.png'}
    """
    if both := {*map(Path.resolve, attacked)} & {*map(Path.resolve, test)}:
        raise PatchcanaryError(f"{min(both)} is in both --test and --paired: keep the attacked photos apart")
    by_stem = defaultdict(list)
    for photo in test:
        by_stem[composed(photo.stem)].append(photo)
    readings = {file: _partners_by_suffix(file, by_stem) for file in attacked}
    # The suffix that all copies have tells whether `a_1_adv` shows `a` or `a_1`.
    shared = set.intersection(*map(set, readings.values()))
    pairs: dict[Path, Path] = {}
    for file, reading in readings.items():
        suffixes = shared or set(reading)
        partners = sorted(photo for suffix in ({""} & suffixes or suffixes) for photo in reading[suffix])
        if len(partners) > 1:
            raise PatchcanaryError(
                f"{file} could be the copy of {partners[0]} or of {partners[1]}: give them other names"
            )
        if other := pairs.get(partners[0]):
            raise PatchcanaryError(
                f"{other} and {file} are both copies of {partners[0]}: give each attack a --paired folder of its own"
            )
        pairs[partners[0]] = file
    if alone := sorted(set(test) - pairs.keys()):
        log.warning(
            "%s has no attacked copy of %d of the test photos, such as %s: they count only as clean photos",
            *(attacked[0].parent, len(alone), alone[0].name),
        )
    return pairs


def place_in(attacked: Pixels, clean: Pixels, unscaled: Shape) -> Floats | None:
    """The (4,) box that the `clean` photo fills in its letterboxed copy, or None if the copy is no such thing.

    The bars may be of any colour, and on both sides or only to the right and below. `unscaled` is the photo's shape in
    the copy's pixels if it was padded and not scaled.
    """
    frame, size = np.array(shape_of(attacked)[::-1]), np.array(shape_of(clean)[::-1])
    whole = geometry.whole(*shape_of(attacked))
    off_by = np.abs(np.subtract(fitted_shape(*shape_of(clean), frame.max()), shape_of(attacked))).max()
    scaled, padded = (size * (frame / size).min()).round(), np.array(unscaled[::-1])
    # A copy with the photo's proportions may still have bars, if they are on all sides.
    sizes = [inner for inner in (scaled, padded) if (inner <= frame).all() and (frame - inner).max() >= _ROUNDING]
    corners = ((corner, inner) for inner in sizes for corner in ((frame - inner) // 2, 0 * inner))
    places = [np.concatenate([corner, corner + inner]).astype(np.float32) for corner, inner in corners]

    def differences(place: Floats) -> Floats:
        left, top, right, bottom = place.astype(int)
        return np.abs(paste(attacked, clean, place).astype(np.float32) - attacked)[top:bottom, left:right]

    # A stretched copy fits the whole frame best.
    best = min([*places, whole], key=lambda place: differences(place).mean())
    if best is not whole and np.median(differences(best)) <= _SAME_VIEW:
        return best
    return whole if off_by < _ROUNDING else None


def _partners_by_suffix(file: Path, by_stem: dict[str, list[Path]]) -> dict[str, list[Path]]:
    stem = composed(file.stem)
    cuts = (match.start() for match in _SUFFIX_START.finditer(stem))
    if not (partners := {stem[cut:]: by_stem[stem[:cut]] for cut in cuts if stem[:cut] in by_stem}):
        raise PatchcanaryError(
            f"{file} has no partner: its name does not start with a test photo's. Add that photo, or remove this"
        )
    return partners
