"""Putting a finished patch on the objects in photo and video files, for `attack apply`."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import av
import numpy as np

from patchcanary.attacks.footage.following import Wearer, followed_frames
from patchcanary.attacks.reusable.presets import Preset
from patchcanary.attacks.wearing.garment import clothes_of
from patchcanary.attacks.wearing.photos import Tally, assess, trials, wear
from patchcanary.attacks.wearing.placement import Placement
from patchcanary.attacks.wearing.rendering import RENDERINGS
from patchcanary.core.detections import Detections, Scene
from patchcanary.core.errors import BadImageError, PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.media.outputs import OutputFolder, stem_of
from patchcanary.media.sources import FileFrame, Source, find_sources, read_frames
from patchcanary.media.video import H264Writer, video_seconds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Trials, noise_card
from patchcanary.protocol.victims import VICTIM_CONFIDENCE, Victim, victims_in
from patchcanary.repair.regions import Mask

WHOLE_VIDEO = 0.0, math.inf

log = logging.getLogger(__name__)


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
            with av.open(f"file:{output}", "w", format="mp4") as file:
                writer = H264Writer(file, "faithful")
                for pixels, time, wearers in frames:
                    tried = Trials(self.detector, partial(self._dress, pixels, wearers, number, index))
                    scene = Scene(self.detector.resize(pixels), Detections.none(), Detections.none(), pixels)
                    worn, outcomes = self._patched(tried, scene, wearers, counts)
                    writer.add(worn, time)
                    progress(f"Patching {path.name}", min(time / length, 1) if length else 0)
                    yield Applied(path, index, output if wearers else None, outcomes)
                    index += 1
                writer.finish()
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
