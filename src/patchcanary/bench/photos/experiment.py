"""What is tested on photos with one detector: the photos and their labels, the attacks and the defences."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from patchcanary.bench.defences.registry import OUTSIDE, named_defences
from patchcanary.bench.material import as_text, files_in, named_paths, read_patches
from patchcanary.bench.photos.conditions import CENTRED, CONDITIONS
from patchcanary.bench.photos.pairs import pair_up
from patchcanary.bench.plan import PER_IMAGE, TRAINED
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.statistics import Label
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.names import COCO
from patchcanary.gradients.workspace import digest
from patchcanary.guard.checks import CHECKS, REPAIR
from patchcanary.guard.guard import Guard
from patchcanary.media.images import read_picture
from patchcanary.media.labels import LabelReader, plain_name
from patchcanary.media.sources import Photo, load_photos
from patchcanary.ops.pixels import shape_of

CLEAN, NO_VICTIM, CARD, PICTURE = HARMLESS = "clean", "no victim", "grey card", "harmless picture"
"""The kinds of image that hold no attack. Each further clean set is a kind too."""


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
