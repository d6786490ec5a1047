"""Putting a finished patch on the objects in photos and videos, and counting how often it works."""

import itertools
import logging
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from patchcanary.attacks.footage.following import Wearer, followed_frames
from patchcanary.attacks.reusable.training import Preset
from patchcanary.attacks.wearing import CENTRED, RENDERINGS, SHARP, Placement, Rendering, Wearing, clothes_of
from patchcanary.core.detections import Detections, Scene
from patchcanary.core.errors import BadImageError, PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.media.outputs import OutputFolder, stem_of
from patchcanary.media.sources import FileFrame, Source, find_sources, read_frames
from patchcanary.media.video import h264_writer, video_seconds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import (
    VICTIM_CONFIDENCE,
    Outcome,
    Trial,
    Trials,
    Victim,
    is_disguised,
    noise_card,
    victims_in,
)
from patchcanary.repair.regions import Mask

WHOLE_VIDEO = 0.0, math.inf

log = logging.getLogger(__name__)


def wear(
    pixels: Pixels,
    patch: Pixels,
    wearers: Floats,
    rng: Generator,
    *,
    rendering: Rendering = SHARP,
    placement: Wearing = CENTRED,
    prints: Sequence[Generator] = (),
) -> tuple[Pixels, Mask]:
    """The (H, W, 3) photo with an (h, w, 3 or 4) patch on each of the (N, 4) `wearers`, and the patches' (H, W) mask.

    `prints` has one generator for each wearer's patch. By default `rng` is used, which also draws the sensor's noise.

    >>> photo, patch = np.zeros((160, 100, 3), np.uint8), np.full((8, 8, 3), 255, np.uint8)
    >>> worn, mask = wear(photo, patch, np.float32([[0, 0, 40, 160]]), np.random.default_rng(0))
    >>> int(mask.sum()), worn[70, 20].tolist()
    (1600, [255, 255, 255])
    """
    image, picture = to_tensor(pixels), to_tensor(patch)
    mask = np.zeros(pixels.shape[:2], bool)
    for wearer, draws in zip(wearers, prints or [rng] * len(wearers), strict=True):
        image, opacity = placement.draw(image, picture, wearer, rendering, draws)
        mask |= opacity.numpy() > 0.1
    return rendering.finish(to_pixels(image), rng), mask


def trials(
    detector: Detector,
    victims: Sequence[Victim],
    seed: int | Sequence[int] = 0,
    *,
    rendering: Rendering = SHARP,
    placement: Wearing = CENTRED,
) -> Trials:
    """Trials in which these victims of one scene all wear a patch, drawn at the resolution of the scene's source."""
    scene = victims[0].scene
    wearers = scene.to_source(geometry.stack(victim.box for victim in victims))

    def dress(patch: Pixels) -> tuple[Pixels, Mask]:
        rng = np.random.default_rng(seed)
        return wear(scene.source, patch, wearers, rng, rendering=rendering, placement=placement)

    return Trials(detector, dress)


@dataclass
class Tally:
    """Counts of the objects that wore a patch, by what the patch and its two controls did to them."""

    objects: int = 0
    hidden: int = 0
    by_card: int = 0
    """Objects that a grey card hides. They count neither as `hidden` nor as `by_noise`."""
    by_noise: int = 0
    misclassified: int = 0
    """Hidden objects that are detected as the wrong class that was asked for."""
    passed: float = 0
    """Hidden objects that raise no alarm from the defence under attack, as a mean over fresh draws."""
    unseen: float = 0
    """Passed objects that have no box in `missed` either."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, astuple(self), astuple(other)))

    def count(self, outcome: Outcome, hidden_by_noise: bool, misclassified: bool | None) -> None:
        """Add one object."""
        self.objects += 1
        self.hidden += outcome == "hidden"
        self.by_card += outcome == "occluded"
        self.by_noise += hidden_by_noise
        self.misclassified += outcome == "hidden" and bool(misclassified)

    def works(self, targeted: bool) -> bool:
        """Whether the patch succeeds on a tenth of the objects, and on more than either control does."""
        successes = self.misclassified if targeted else self.hidden
        return successes > max(self.by_card, self.by_noise) and successes >= self.objects / 10


def assess(victim: Victim, trial: Trial, noise: Trial, wrong_class: int | None) -> tuple[Outcome, bool, bool | None]:
    """The patch's outcome, whether noise hides the victim too, and whether they are detected as `wrong_class`."""
    misclassified = None if wrong_class is None else is_disguised(victim, trial.scene.detections, wrong_class)
    return trial.outcome(victim), noise.outcome(victim) == "hidden", misclassified


@dataclass(frozen=True)
class Applied:
    """The line that `attack apply --json` prints for one frame. `output` is None if nobody in it wears the patch."""

    source: Path
    frame: int
    output: Path | None = None
    wearers: Sequence[dict[str, object]] = ()
    error: str | None = None


@dataclass
class FileCounts:
    """What happened in one photo or video: the frames with a wearer, the wearers' numbers, and their outcomes."""

    source: Source
    frames: int = 0
    wearers: set[int] = field(default_factory=set)
    tally: Tally = field(default_factory=Tally)


@dataclass
class PatchApplier:
    """Puts a patch on every confidently detected target, or with `largest` only on the benchmark's victim."""

    patch: Pixels
    detector: Detector
    class_ids: Sequence[int]
    preset: Preset
    placement: Placement
    clothes: Path | None = None
    """A folder of masks, for a garment."""
    largest: bool = False
    span: tuple[float, float] = WHOLE_VIDEO
    """The seconds since a video's first frame between which the patch is worn."""
    written: dict[Path, FileCounts] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._wrong_class = self.preset.wrong_class_id(self.detector, self.class_ids)
        self._rendering = self.preset.posed(RENDERINGS[self.preset.rendering])

    def run(self, names: Sequence[str | Path], out: Path, progress: Progress = no_progress) -> Iterator[Applied]:
        """Write each patched photo and video to the folder `out`, at its own size, and note it in `written`."""
        sources = find_sources(names)
        if self.span != WHOLE_VIDEO and not any(source.is_video or source.error for source in sources):
            raise PatchcanaryError("--start and --end are times in a video: give one, or leave them out")
        folder, numbers = OutputFolder(out), itertools.count()
        for source in sources:
            if source.is_video and not source.error:
                yield from self._on_video(source, next(numbers), folder, progress)
            else:
                yield from (self._on_photo(frame, next(numbers), folder) for frame in read_frames(source))

    def _on_photo(self, frame: FileFrame, number: int, folder: OutputFolder) -> Applied:
        path, counts = frame.source.path, FileCounts(frame.source)
        if frame.pixels is None:
            return Applied(path, frame.index, error=frame.error)
        scene = self.detector.look(frame.pixels)
        victims = victims_in(scene, self.class_ids)[:1] if self.largest else victims_in(scene, self.class_ids, 0)
        if not victims:
            return Applied(path, frame.index)
        placement = self.preset.wearing(self.placement, clothes_of(path, self.clothes))
        seed = self.preset.seed, number
        tried = trials(self.detector, victims, seed, rendering=self._rendering, placement=placement)
        wearers = [Wearer(row, victim.class_id, scene.to_source(victim.box), 1) for row, victim in enumerate(victims)]
        pixels, outcomes = self._patched(tried, scene, wearers, counts)
        [output] = folder.save(frame, {".png": pixels})
        self.written[output] = counts
        return Applied(path, frame.index, output, outcomes)

    def _on_video(self, source: Source, number: int, folder: OutputFolder, progress: Progress) -> Iterator[Applied]:
        """Patch one video. The output is kept only if the whole video could be read and someone wears the patch."""
        path, counts, index = source.path, FileCounts(source), 0
        if self.clothes:
            raise PatchcanaryError(f"{path} is a video, and a mask fits one photo: use --garment for --clothes")
        frames = followed_frames(path, self.detector, self.class_ids, self.span, largest=self.largest)
        length, [output] = video_seconds(path), folder.reserve(stem_of(path), [".mp4"])
        try:
            with h264_writer(output, "mp4", "faithful") as write:
                for pixels, time, wearers in frames:
                    tried = Trials(self.detector, partial(self._dress, pixels, wearers, number, index))
                    scene = Scene(self.detector.resize(pixels), Detections.none(), Detections.none(), pixels)
                    worn, outcomes = self._patched(tried, scene, wearers, counts)
                    write(worn, time)
                    progress(f"Patching {path.name}", min(time / length, 1) if length else 0)
                    yield Applied(path, index, output if wearers else None, outcomes)
                    index += 1
            if counts.frames:
                self.written[output] = counts
            else:
                log.info("Skipped %s, which shows nobody to wear the patch", path)
        except BadImageError as error:
            yield Applied(path, index, error=str(error).removeprefix(f"{path}: "))
        finally:
            if output not in self.written:
                output.unlink(missing_ok=True)

    def _dress(
        self, pixels: Pixels, wearers: Sequence[Wearer], video: int, frame: int, patch: Pixels
    ) -> tuple[Pixels, Mask]:
        """A video's frame with the patch on. Each wearer keeps one print, while the sensor's noise is drawn afresh."""
        prints = [np.random.default_rng([self.preset.seed, video, wearer.number]) for wearer in wearers]
        sensor = np.random.default_rng([self.preset.seed, video, frame, 1])
        boxes, placement = geometry.stack(wearer.box for wearer in wearers), self.preset.wearing(self.placement)
        rendering = replace(self._rendering, jpeg=None)  # The video has its own compression.
        return wear(pixels, patch, boxes, sensor, rendering=rendering, placement=placement, prints=prints)

    def _patched(
        self, tried: Trials, scene: Scene, wearers: Sequence[Wearer], counts: FileCounts
    ) -> tuple[Pixels, list[dict[str, object]]]:
        """The frame with the patch on, and each wearer's outcome, which is also added to `counts`."""
        trial, noise, outcomes = tried.of(self.patch), tried.of(noise_card(self.patch)), []
        counts.frames += bool(wearers)
        for wearer in wearers:
            counts.wearers.add(wearer.number)
            victim, outcome = Victim(scene, scene.from_source(wearer.box), wearer.class_id), None
            # A miss proves nothing in a frame where the detector is unsure of the wearer even with no patch on.
            if wearer.score >= VICTIM_CONFIDENCE:
                outcome = trial.outcome(victim)
                counts.tally.count(*assess(victim, trial, noise, self._wrong_class))
            box = [round(side, 1) for side in wearer.box.tolist()]
            outcomes.append({"number": wearer.number, "box": box, "outcome": outcome})
        return trial.pixels, outcomes
