"""`attack apply`: a finished patch on the objects in photos."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patchcanary.attacks.applying import trials
from patchcanary.attacks.commands.tally import Tally
from patchcanary.attacks.placement import Wearing
from patchcanary.attacks.rendering import Rendering
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import Outcome, noise_card
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import Frame, find_sources, read_frames
from patchcanary.ops.boxes import Box, as_box
from patchcanary.ops.pixels import Pixels
from patchcanary.training.victims import victims_in


@dataclass(frozen=True)
class Applied:
    """One frame's result. `output` is None when it had nothing to attack, or has an `error`."""

    source: Path
    frame: int
    output: Path | None = None
    wearers: list[tuple[Box, Outcome]] = field(default_factory=list)
    error: str | None = None


@dataclass
class PatchApplier:
    """Puts a patch on every surely detected target, or with `largest` on the benchmark's one victim."""

    patch: Pixels
    detector: Detector
    class_ids: Sequence[int]
    rendering: Rendering
    placement_in: Callable[[Path], Wearing]
    """How the patch is worn in the photo of this name."""
    largest: bool = False
    wrong_class: int | None = None
    seed: int = 0
    tally: Tally = field(default_factory=Tally)

    def run(self, names: Sequence[str | Path], out: Path) -> Iterator[Applied]:
        """Write each patched frame to the folder `out`, at its own size, and count it in `tally`."""
        sources = find_sources(names)
        folder = OutputFolder(out)
        frames = (frame for source in sources for frame in read_frames(source))
        return (self._apply(frame, number, folder) for number, frame in enumerate(frames))

    def _apply(self, frame: Frame, number: int, folder: OutputFolder) -> Applied:
        path = frame.source.path
        if frame.pixels is None:
            return Applied(path, frame.index, error=frame.error)
        scene = self.detector.look(frame.pixels)
        victims = victims_in(scene, self.class_ids)[:1] if self.largest else victims_in(scene, self.class_ids, 0)
        if not victims:
            return Applied(path, frame.index)
        seed, placement = [self.seed, number], self.placement_in(path)
        tried = trials(self.detector, victims, seed, rendering=self.rendering, placement=placement)
        trial, noise = tried.of(self.patch), tried.of(noise_card(self.patch))
        for victim in victims:
            self.tally.add(victim, trial, noise, self.wrong_class)
        [output] = folder.save(frame, {".png": trial.pixels})
        wearers = [(as_box(scene.to_source(victim.box)), trial.outcome(victim)) for victim in victims]
        return Applied(path, frame.index, output, wearers)
