"""The clean and the attacked frames that make_scoring.py fits on: photos that `fit` keeps aside, and real footage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from patchcanary import Detector, Scene
from patchcanary.attacks.applier import trials
from patchcanary.attacks.footage.clips import Condition, dresser
from patchcanary.attacks.footage.walks import TrackedWearer
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.wearing import (
    CENTRED,
    MONOCHROME,
    OFF_CENTRE,
    PRINT_LIKE,
    RENDERINGS,
    SHARP,
    Garment,
    read_clothes,
)
from patchcanary.fitting.data.textures import Textures
from patchcanary.gradients.tensors import to_pixels
from patchcanary.media.labels import LabelReader
from patchcanary.media.sources import Photo, load_photos, split_photos, spread, timed_frames
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, through_jpeg
from patchcanary.ops.sampling import pick
from patchcanary.protocol.trials import Victim, grey_card, is_hidden, victims_in

SETS = ("coco/images/train", "voc", "people", "fashion/images/dev")
SQUARES = ("torus", "naturalistic", "dog", "print", "print", "decoy")
ON_PHOTOS = {
    "sharp": (SHARP, CENTRED, SQUARES),
    "print-like": (PRINT_LIKE, CENTRED, SQUARES),
    "dull": (RENDERINGS["dull"], OFF_CENTRE, SQUARES),
    "monochrome": (MONOCHROME, CENTRED, ("monochrome", *SQUARES)),
    "garment": (PRINT_LIKE, None, ("garment", "camouflage", "torus")),
    "crowd": (PRINT_LIKE, CENTRED, SQUARES),
    "far": (PRINT_LIKE, CENTRED, ("far", "far", "print")),
    "aware": (PRINT_LIKE, CENTRED, ("aware",)),
    "weak": (PRINT_LIKE, CENTRED, ()),
}
"""A rendering, a placement or None for a garment, and the patches. The copy has trained on only `dog` and `aware`."""
ON_FOOTAGE: dict[str, tuple[Condition, tuple[str, ...]]] = {
    "real garment": ("garment", ("garment", "camouflage", "torus", "naturalistic")),
    "real patch": ("patch", ("print", "far", "torus", "naturalistic")),
    "real aware": ("patch", ("aware",)),
}
Attacks = dict[str, tuple[Condition, list[Pixels]]]
"""By the name of its kind, how an attack is worn and its textures."""
CASES_EACH, TRIES_FOR_A_CASE = 50, 5
FASHION_PHOTOS, MOSAICS, SECONDS_BETWEEN_FRAMES = 80, 30, 3
CROWD = 12
"""From about this many people in a photo, COCO leaves the rest unlabelled."""
SETTINGS = ((640, 0.25), (640, 0.25), (640, 0.25), (640, 0.5), (640, 0.7), (320, 0.25), (320, 0.5))


@dataclass(frozen=True)
class Case:
    """A scene at the detector's `size`, with the victim that is hidden in it if there is one."""

    kind: str
    size: int
    scene: Scene
    victim: Victim | None = None
    labels: Floats | None = None
    """The (N, 4) boxes of all its people, if they are known."""


@dataclass
class Cases:
    """Makes the cases for one detector. `share` thins them out."""

    data: Path
    detector: Detector
    share: float = 1.0

    def __post_init__(self) -> None:
        self.person = self.detector.class_id("person")
        self.rng: Generator = np.random.default_rng(list(self.detector.name.encode()))

    @cached_property
    def photos(self) -> list[Photo]:
        _, aside = split_photos(load_photos([self.data / name for name in SETS], self.detector.resize, 2000))
        fashion = [photo for photo in aside if "fashion" in photo.source.path.parts]
        others = [photo for photo in aside if "fashion" not in photo.source.path.parts]
        return self._thinned(others + fashion[:FASHION_PHOTOS])

    @cached_property
    def scenes(self) -> list[Scene]:
        return [self.detector.look(photo.pixels) for photo in self.photos]

    @cached_property
    def mosaics(self) -> list[Scene]:
        """Nine photos in one large frame, whose people are far away."""
        frames = []
        for _ in range(round(MOSAICS * self.share)):
            tiles = [cv2.resize(pick(self.photos, self.rng).pixels, (576, 432)) for _ in range(9)]
            frames.append(np.vstack([np.hstack(tiles[row : row + 3]) for row in (0, 3, 6)]))
        return [self.detector.look(pixels) for pixels in frames]

    def clean(self) -> Iterator[Case]:
        reader = LabelReader(None, self.detector.class_names)
        for photo, scene in zip(self.photos, self.scenes, strict=True):
            labels = reader.of(photo.source.path, scene.shape)
            people = geometry.stack(label.box for label in labels or () if label.name == "person")
            is_labelled = labels is not None and len(people) < CROWD
            yield Case("photo", 640, scene, labels=people * np.tile(scene.shape[::-1], 2) if is_labelled else None)
            worse = pick((PRINT_LIKE, MONOCHROME), self.rng).finish(photo.pixels, self.rng)
            yield self._at_any_setting("photo", worse)
        yield from (Case("mosaic", 640, scene) for scene in self.mosaics)
        yield from (self._at_any_setting("footage", pixels) for pixels in self.footage())

    def footage(self) -> Iterator[Pixels]:
        for video in self._thinned(sorted([*self.data.glob("footage/dev/*.mp4"), *self.data.glob("cctv/dev/*")])):
            yield from (pixels for pixels, _ in islice(timed_frames(video, 1 / SECONDS_BETWEEN_FRAMES), 12))

    def attacked_photos(self, kind: str) -> Iterator[Case]:
        rendering, placement, names = ON_PHOTOS[kind]
        victims, patches = self._victims_for(kind), shipped_patches()
        textures = Textures([patches[f"yolov8n-{name}"] for name in SQUARES], self.scenes)

        def attempt(number: int) -> Case | None:
            victim, mask = pick(victims, self.rng)
            # Patches that were made for another detector hide only some. Spoilt ones, and pictures, stand for them.
            spoilt = None if names else pick((textures.naturalistic, textures.hostile), self.rng)(self.rng)
            patch = patches[f"yolov8n-{pick(names, self.rng)}"] if spoilt is None else to_pixels(spoilt)
            wearing = placement or Garment(read_clothes(mask) if mask else None)
            trial = trials(self.detector, [victim], number, rendering=rendering, placement=wearing).of(patch)
            scene = _at_confidence(
                trial.scene, 0.25 if is_hidden(victim, trial.scene.detections) else self.rng.choice([0.25, 0.25, 0.5])
            )
            is_attack = is_hidden(victim, scene.detections) and not trial.control.hides(victim)
            return Case(kind, 640, scene, replace(victim, scene=scene)) if is_attack else None

        count = round(CASES_EACH * self.share * (3 if kind == "weak" else 1))
        return islice(filter(None, map(attempt, range(TRIES_FOR_A_CASE * count))), count)

    def attacked_footage(self, wearers: Sequence[TrackedWearer], attacks: Attacks) -> Iterator[Case]:
        """Each wearer in one frame for each kind of attack, and in a second if that does not hide them."""
        for seed, wearer in enumerate(self._thinned(wearers)):
            walk = wearer.walk()
            for kind, (condition, patches) in attacks.items():
                for number in self.rng.choice(walk.in_view, 2).tolist():
                    patch = pick(patches, self.rng)
                    frames = (dresser(walk, worn, condition, seed)(number) for worn in (patch, grey_card(patch)))
                    case = self._at_any_setting(kind, through_jpeg(next(frames), 75))
                    victim = Victim(case.scene, case.scene.from_source(walk.boxes[number]), self.person)
                    grey = self.detector.with_settings(size=case.size).look
                    if is_hidden(victim, case.scene.detections) and not is_hidden(
                        victim, grey(next(frames)).detections
                    ):
                        yield replace(case, victim=victim)
                        break

    def _victims_for(self, kind: str) -> list[tuple[Victim, Path | None]]:
        """The victims that suit a condition, each with the file of their clothes' mask if there is one."""
        if kind == "far":
            small = (victim for scene in self.mosaics for victim in victims_in(scene, [self.person], 0.08))
            return [(victim, None) for victim in small if geometry.sizes(victim.box)[1] < 0.18 * 640]
        found = []
        for photo, scene in zip(self.photos, self.scenes, strict=True):
            mask = next(self.data.glob(f"fashion/masks/dev/{photo.source.path.stem}.*"), None)
            is_crowd = len(scene.detections.only([self.person])) >= 4
            if {"crowd": is_crowd, "weak": not mask}.get(kind, bool(mask) or "garment" not in kind):
                victims = victims_in(scene, [self.person])
                found += [(victim, mask) for victim in (victims if kind in ("crowd", "weak") else victims[:1])]
        return found

    def _at_any_setting(self, kind: str, pixels: Pixels) -> Case:
        size, confidence = pick(SETTINGS, self.rng)
        return Case(kind, size, self.detector.with_settings(size=size, confidence=confidence).look(pixels))

    def _thinned(self, items: Sequence) -> list:
        return spread(items, round(len(items) * self.share))


def shipped_attacks() -> Attacks:
    patches = shipped_patches()
    return {kind: (worn, [patches[f"yolov8n-{name}"] for name in names]) for kind, (worn, names) in ON_FOOTAGE.items()}


def _at_confidence(scene: Scene, confidence: float) -> Scene:
    return replace(scene, detections=scene.detections.where(scene.detections.scores > confidence))
