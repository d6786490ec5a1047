"""`attack apply`: a finished patch on the objects in photos and videos."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import av
import numpy as np

from patchcanary.attacks.footage.following import Wearer, followed_frames
from patchcanary.attacks.wearing.photos import Tally, trials, wear
from patchcanary.attacks.wearing.placement import Wearing
from patchcanary.attacks.wearing.rendering import Rendering
from patchcanary.core.detections import Detections
from patchcanary.core.errors import BadImageError, PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.media.h264 import H264Writer
from patchcanary.media.outputs import OutputFolder, stem_of
from patchcanary.media.sources import FileFrame, Source, find_sources, read_frames
from patchcanary.media.video import video_seconds
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Box, as_box
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import Outcome, Trial, Trials, noise_card
from patchcanary.protocol.victims import VICTIM_CONFIDENCE, Victim, victims_in
from patchcanary.repair.completion import Mask

WHOLE_VIDEO = 0.0, math.inf

Outcomes = Sequence[tuple[Box, Outcome | None]]
"""Each wearer's box. In a video, one whom the detector is not sure of even with no patch on has no outcome."""


@dataclass(frozen=True)
class Applied:
    """One frame's result. `output` is None when it had nothing to attack, or has an `error`."""

    source: Path
    frame: int
    output: Path | None = None
    wearers: Outcomes = ()
    error: str | None = None


@dataclass
class PatchApplier:
    """Puts a patch on every surely detected target, or with `largest` on the benchmark's one victim."""

    patch: Pixels
    detector: Detector
    class_ids: Sequence[int]
    rendering: Rendering
    placement_in: Callable[[Source], Wearing]
    """How the patch is worn in this photo or video."""
    largest: bool = False
    wrong_class: int | None = None
    seed: int = 0
    span: tuple[float, float] = WHOLE_VIDEO
    """The seconds since a video's first frame from which, and until which, the patch is worn."""
    tally: Tally = field(default_factory=Tally)
    written: list[Path] = field(default_factory=list)

    def run(self, names: Sequence[str | Path], out: Path, progress: Progress = no_progress) -> Iterator[Applied]:
        """Write each patched photo and video to the folder `out`, at its own size, and count its frames in `tally`."""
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
        path = frame.source.path
        if frame.pixels is None:
            return Applied(path, frame.index, error=frame.error)
        scene = self.detector.look(frame.pixels)
        victims = victims_in(scene, self.class_ids)[:1] if self.largest else victims_in(scene, self.class_ids, 0)
        if not victims:
            return Applied(path, frame.index)
        seed, placement = [self.seed, number], self.placement_in(frame.source)
        tried = trials(self.detector, victims, seed, rendering=self.rendering, placement=placement)
        trial = self._counted(tried, victims)
        self.written += folder.save(frame, {".png": trial.pixels})
        wearers = [(as_box(scene.to_source(victim.box)), trial.outcome(victim)) for victim in victims]
        return Applied(path, frame.index, self.written[-1], wearers)

    def _counted(self, tried: Trials, victims: Sequence[Victim]) -> Trial:
        """The patch's trial, once the victims are in the tally."""
        trial, noise = tried.of(self.patch), tried.of(noise_card(self.patch))
        for victim in victims:
            self.tally.add(victim, trial, noise, self.wrong_class)
        return trial

    def _on_video(self, source: Source, number: int, folder: OutputFolder, progress: Progress) -> Iterator[Applied]:
        """The video is kept only if it is whole and someone in it wears the patch."""
        path, placement, tally_before = source.path, self.placement_in(source), self.tally.model_copy()
        frames = followed_frames(path, self.detector, self.class_ids, self.span, largest=self.largest)
        length, [output] = video_seconds(path), folder.reserve(stem_of(path), [".mp4"])
        count, is_worn = 0, False
        try:
            with av.open(f"file:{output}", "w", format="mp4") as file:
                writer = H264Writer(file, "faithful")
                for pixels, time, wearers in frames:
                    dress = partial(self._dress, pixels, wearers, placement, number, count)
                    worn, outcomes = self._on_frame(pixels, wearers, Trials(self.detector, dress))
                    writer.add(worn, time)
                    progress(f"Patching {path.name}", min(time / length, 1) if length else 0)
                    yield Applied(path, count, output if wearers else None, outcomes)
                    count, is_worn = count + 1, is_worn or bool(wearers)
                writer.finish()
            self.written += [output] * is_worn
        except BadImageError as error:
            self.tally = tally_before
            yield Applied(path, count, error=str(error).removeprefix(f"{path}: "))
        finally:
            if output not in self.written:
                output.unlink(missing_ok=True)

    def _dress(
        self, pixels: Pixels, wearers: Sequence[Wearer], placement: Wearing, video: int, frame: int, patch: Pixels
    ) -> tuple[Pixels, Mask]:
        """Each wearer has one print all along, and so the same draw in every frame. The sensor's noise is fresh."""
        prints = [np.random.default_rng([self.seed, video, it.number]) for it in wearers]
        sensor, boxes = np.random.default_rng([self.seed, video, frame, 1]), geometry.stack(it.box for it in wearers)
        rendering = replace(self.rendering, jpeg=None)  # The video has its own compression.
        return wear(pixels, patch, boxes, sensor, rendering=rendering, placement=placement, prints=prints)

    def _on_frame(self, pixels: Pixels, wearers: Sequence[Wearer], tried: Trials) -> tuple[Pixels, Outcomes]:
        nothing = Detections.none()
        scene = Scene(self.detector.resize(pixels), nothing, nothing, pixels)
        detected = (it for it in wearers if it.score >= VICTIM_CONFIDENCE)
        victims = {it.number: Victim(scene, scene.from_source(it.box), it.class_id) for it in detected}
        trial = self._counted(tried, list(victims.values()))
        outcomes = {number: trial.outcome(victim) for number, victim in victims.items()}
        return trial.pixels, [(as_box(it.box), outcomes.get(it.number)) for it in wearers]
