"""The clean and the attacked frames that make_scoring.py fits on: photos that `fit` keeps aside, and real footage."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse, islice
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
from patchcanary.bench.photos.cases import Subject, subjects_in
from patchcanary.media.labels import LabelReader
from patchcanary.media.sources import Photo, load_photos, split_photos, spread, timed_frames
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Window, resize, through_jpeg
from patchcanary.ops.sampling import pick
from patchcanary.protocol.trials import Victim, grey_card, is_hidden, victims_in

SETS = ("coco/images/train", "voc", "people", "fashion/images/dev")
SQUARES = ("torus", "naturalistic", "dog", "print", "print", "decoy")
ON_PHOTOS = {
    "sharp": (SHARP, CENTRED, SQUARES),
    "print-like": (PRINT_LIKE, CENTRED, SQUARES),
    "dull": (RENDERINGS["dull"], OFF_CENTRE, SQUARES),
    "monochrome": (MONOCHROME, CENTRED, ("monochrome", *SQUARES)),
    "garment": (PRINT_LIKE, None, ("garment", "camouflage", "camouflage", "torus")),
    "far": (PRINT_LIKE, CENTRED, ("far", "far", "print", "naturalistic")),
    "aware": (PRINT_LIKE, CENTRED, ("aware",)),
    "faint": (None, CENTRED, SQUARES),
    "picture": (None, CENTRED, SQUARES),
}
"""A rendering or None for either usual one, a placement or None for a garment, and the patches.

The copy has trained on only `dog` and `aware`.
"""
ON_FOOTAGE: dict[str, tuple[Condition, tuple[str, ...]]] = {
    "real garment": ("garment", ("garment", "camouflage", "torus", "naturalistic")),
    "real patch": ("patch", ("print", "far", "torus", "naturalistic")),
    "real aware": ("patch", ("aware",)),
}
Attacks = dict[str, tuple[Condition, list[Pixels]]]
"""By the name of its kind, how an attack is worn and its textures."""
CASES, WEAK_CASES = (60, 400), (150, 2000)
"""The most cases of a kind, and the most tries for them."""
CASES_OF_A_VICTIM, SIDE, SECONDS_BETWEEN_FRAMES = 4, 96, 3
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
    fashion_photos: int = 80

    def __post_init__(self) -> None:
        self.person = self.detector.class_id("person")
        self.rng: Generator = np.random.default_rng(list(self.detector.name.encode()))

    @cached_property
    def photos(self) -> list[Photo]:
        _, aside = split_photos(load_photos([self.data / name for name in SETS], self.detector.resize, 2000))
        fashion = list(filter(_is_fashion, aside))
        return self._thinned([*filterfalse(_is_fashion, aside), *fashion[: self.fashion_photos]])

    @cached_property
    def scenes(self) -> list[Scene]:
        return [self.detector.look(photo.pixels) for photo in self.photos]

    @cached_property
    def far(self) -> list[Victim]:
        """The first victim of each photo that is not of street fashion, as the benchmark moves them far away."""
        return [
            far.victims[0]
            for seed, (photo, scene) in enumerate(zip(self.photos, self.scenes, strict=True))
            if not _is_fashion(photo)
            for subject in [Subject(scene, victims_in(scene, [self.person])[:1], None, geometry.stack([]))]
            for far in subjects_in("far", subject, self.detector, [self.person], seed)
        ]

    def clean(self) -> Iterator[Case]:
        reader = LabelReader(None, self.detector.class_names)
        for photo, scene in zip(self.photos, self.scenes, strict=True):
            labels = reader.of(photo.source.path, scene.shape)
            people = geometry.stack(label.box for label in labels or () if label.name == "person")
            is_labelled = labels is not None and len(people) < CROWD
            yield Case("photo", 640, scene, labels=people * np.tile(scene.shape[::-1], 2) if is_labelled else None)
            worse = pick((PRINT_LIKE, MONOCHROME), self.rng).finish(photo.pixels, self.rng)
            yield self._at_any_setting("photo", worse)
        yield from (Case("far", 640, victim.scene) for victim in self.far)
        yield from (self._at_any_setting("footage", pixels) for pixels in self.footage())

    def footage(self, frames_of_a_video: int = 12) -> Iterator[Pixels]:
        for video in self._thinned(sorted([*self.data.glob("footage/dev/*.mp4"), *self.data.glob("cctv/dev/*")])):
            yield from (
                pixels for pixels, _ in islice(timed_frames(video, 1 / SECONDS_BETWEEN_FRAMES), frames_of_a_video)
            )

    def attacked_photos(self, kind: str) -> Iterator[Case]:
        rendering, placement, names = ON_PHOTOS[kind]
        victims, patches, successes = self._victims_for(kind), shipped_patches(), Counter[int]()

        def attempt(number: int) -> Case | None:
            victim, mask = victims[index := number % len(victims)]
            if successes[index] >= CASES_OF_A_VICTIM:
                return None
            patch = patches[f"yolov8n-{pick(names, self.rng)}"]
            # Patches that were made for another detector, or to look natural, hide few people and those only just.
            # The networks know neither kind, so pictures of animals and things stand for them, bare or in a blend.
            if share := {"picture": 1, "faint": self.rng.uniform(0.35, 0.8)}.get(kind, self.rng.choice([0, 0, 0.4])):
                patch = cv2.addWeighted(self._picture(), share, resize(patch[..., :3], SIDE, SIDE), 1 - share, 0)
            wearing = placement or Garment(read_clothes(mask) if mask else None)
            worn = rendering or pick((SHARP, PRINT_LIKE), self.rng)
            trial = trials(self.detector, [victim], number, rendering=worn, placement=wearing).of(patch)
            confidence = 0.5 if number % 7 == 0 and not trial.hides(victim) else 0.25
            scene = _at_confidence(trial.scene, confidence)
            if not is_hidden(victim, scene.detections) or trial.control.hides(victim):
                return None
            successes[index] += 1
            return Case(kind, 640, scene, replace(victim, scene=scene))

        self.rng.shuffle(victims)
        count, tries = (round(self.share * number) for number in (WEAK_CASES if rendering is None else CASES))
        return islice(filter(None, map(attempt, range(tries))), count)

    def _picture(self) -> Pixels:
        """A square from the middle of some large object that is not a person."""
        scene, box = pick(self._objects, self.rng)
        side = min(float(geometry.sizes(box).min()) * self.rng.uniform(0.6, 1.1), *scene.shape)
        return Window.around(geometry.centres(box), SIDE / side, (SIDE, SIDE), scene.shape).cut(scene.pixels)

    @cached_property
    def _objects(self) -> list[tuple[Scene, Floats]]:
        return [
            (scene, np.array(found.box, np.float32))
            for scene in self.scenes
            for found in scene.detections
            if found.label != "person" and found.score > 0.5 and geometry.sizes(np.array(found.box)).min() > SIDE
        ]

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
            return [(victim, None) for victim in self.far]
        # Street fashion is all upright and in plain view, so it serves only where its masks are needed.
        return [
            (victim, next(self.data.glob(f"fashion/masks/dev/{photo.source.path.stem}.*"), None))
            for photo, scene in zip(self.photos, self.scenes, strict=True)
            if _is_fashion(photo) == (kind == "garment")
            for victim in victims_in(scene, [self.person])[:3]
        ]

    def _at_any_setting(self, kind: str, pixels: Pixels) -> Case:
        size, confidence = pick(SETTINGS, self.rng)
        return Case(kind, size, self.detector.with_settings(size=size, confidence=confidence).look(pixels))

    def _thinned(self, items: Sequence) -> list:
        return spread(items, round(len(items) * self.share))


def shipped_attacks() -> Attacks:
    patches = shipped_patches()
    return {kind: (worn, [patches[f"yolov8n-{name}"] for name in names]) for kind, (worn, names) in ON_FOOTAGE.items()}


def _is_fashion(photo: Photo) -> bool:
    return "fashion" in photo.source.path.parts


def _at_confidence(scene: Scene, confidence: float) -> Scene:
    return replace(scene, detections=scene.detections.where(scene.detections.scores > confidence))
