"""`attack apply`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchcanary.attacks.placement import CENTRED, Placement
from patchcanary.attacks.rendering import Rendering, wear
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import Outcome, grey_card, is_hidden, noise_card, outcome_of
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import Frame, find_sources, read_frames
from patchcanary.ops.boxes import Box, as_box
from patchcanary.ops.pixels import Pixels
from patchcanary.redteam.tally import Tally


@dataclass(frozen=True)
class Applied:
    """`output` is None when the frame had nothing to attack, or has an `error`."""

    source: Path
    frame: int
    output: Path | None = None
    wearers: list[tuple[Box, Outcome]] = field(default_factory=list)
    error: str | None = None


@dataclass
class PatchApplier:
    """Puts a patch on every surely detected target, or with `largest` on the benchmark's one victim."""

    patch: Tensor
    detector: Detector
    class_ids: Sequence[int]
    rendering: Rendering
    largest: bool = False
    wrong_class: int | None = None
    seed: int = 0
    placement: Placement = CENTRED
    tally: Tally = field(default_factory=Tally)

    def run(self, names: Sequence[str | Path], out: Path) -> Iterator[Applied]:
        sources = find_sources(names)
        folder = OutputFolder(out)
        frames = (frame for source in sources for frame in read_frames(source))
        return (self._apply(frame, number, folder) for number, frame in enumerate(frames))

    def _apply(self, frame: Frame, number: int, folder: OutputFolder) -> Applied:
        if (pixels := frame.pixels) is None:
            return Applied(frame.source.path, frame.index, error=frame.error)
        scene = self.detector.look(pixels)
        victims = scene.victims(self.class_ids)[:1] if self.largest else scene.victims(self.class_ids, min_height=0)
        if not victims:
            return Applied(frame.source.path, frame.index)
        boxes = scene.to_source(torch.stack([victim.box for victim in victims]))

        def worn(picture: Tensor) -> Pixels:
            rng = np.random.default_rng([self.seed, number])
            return wear(pixels, picture, boxes, rng, rendering=self.rendering, placement=self.placement)[0]

        patched, carded, noisy = map(worn, (self.patch, grey_card(self.patch), noise_card(self.patch)))
        with_patch, with_card, with_noise = (self.detector.look(it).detections for it in (patched, carded, noisy))
        wearers = []
        for victim, box in zip(victims, boxes, strict=True):
            outcome = outcome_of(is_hidden(victim, with_patch), is_hidden(victim, with_card))
            self.tally.add(victim, outcome, with_patch, is_hidden(victim, with_noise), self.wrong_class)
            wearers.append((as_box(box), outcome))
        [output] = folder.save(frame, {".png": patched})
        return Applied(frame.source.path, frame.index, output, wearers)
