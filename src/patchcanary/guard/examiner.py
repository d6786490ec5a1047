"""Finding a frame's suspects and running the checks on them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from numpy.random import Generator
from torch import Tensor

from patchcanary.core import boxes as geometry
from patchcanary.core.detector import Detector
from patchcanary.core.scenes import Scene
from patchcanary.guard.checks import Checks, Experiment
from patchcanary.guard.evidence import CANARY, CHECKS, REPAIR, WOODPECKER, Evidence, Examination, Fill
from patchcanary.guard.suspects import CandidateRule, Suspect, draw_indices, wearer_of
from patchcanary.probes.bank import Bank
from patchcanary.repair.fillers import Filler, Inpainting
from patchcanary.repair.regions import Region, find_regions
from patchcanary.repair.segmenter import Segmenter

REPAIR_WINDOW = 224
_MAX_MASKS = 4
_MIN_MASK_SIDE = 16


@dataclass(frozen=True)
class Examiner:
    detector: Detector
    protected: Sequence[int]
    segmenter: Segmenter
    bank: Bank | None = None
    candidates: CandidateRule = field(default_factory=CandidateRule)
    filler: Filler = field(default_factory=Inpainting)

    @property
    def available(self) -> tuple[str, ...]:
        has = {CANARY: self.bank and self.bank.canaries, WOODPECKER: self.bank and self.bank.woodpeckers, REPAIR: True}
        return tuple(check for check in CHECKS if has[check])

    @torch.no_grad()
    def examine(
        self, scene: Scene, checks: Collection[str], rng: Generator, extra: Tensor | None = None
    ) -> Examination:
        # A stream each, so that a check makes the same draws whichever others run beside it.
        mask_rng, suspect_rng, canary_rng, woodpecker_rng = rng.spawn(4)
        lab = Checks(self.detector, self.protected, scene)
        fills, skipped = self._fills(scene, mask_rng) if REPAIR in checks else ([], 0)
        experiments = [lab.repair(fill, REPAIR_WINDOW) for fill in fills]
        if self.bank and (CANARY in checks or WOODPECKER in checks):
            candidates = self.candidates.find(scene, self.protected)
            drawn = draw_indices([suspect.weight for suspect in candidates], self.candidates.limit, suspect_rng)
            skipped += len(candidates) - len(drawn)
            suspects = [candidates[index] for index in drawn] + [
                Suspect(box, 1) for box in ([] if extra is None else extra)
            ]
            suspects += self._mask_suspects(scene, fills)
            if CANARY in checks:
                experiments += [lab.canary(self.bank, suspect, canary_rng) for suspect in suspects]
            if WOODPECKER in checks:
                experiments += [lab.woodpecker(self.bank, suspect, woodpecker_rng) for suspect in suspects]
        return Examination(scene, list(self._run(experiments)), fills, skipped)

    def regions(self, scene: Scene) -> list[Region]:
        found = find_regions(self.segmenter.heat(scene.pixels), scene.shape)
        return [region for region in found if geometry.sizes(region.box).min() >= _MIN_MASK_SIDE]

    def _fills(self, scene: Scene, rng: Generator) -> tuple[list[Fill], int]:
        """Surest first and cumulative: two patches on one wearer both go, and a doubtful mask spoils no surer one."""
        regions = self.regions(scene)
        weights = [float(geometry.areas(region.box).sqrt()) * region.confidence**8 for region in regions]
        fills, pixels = [], scene.pixels
        for index in draw_indices(weights, _MAX_MASKS, rng):
            pixels = self.filler(pixels, regions[index].mask)
            fills.append(Fill(regions[index], pixels))
        return fills, len(regions) - len(fills)

    def _mask_suspects(self, scene: Scene, fills: Sequence[Fill]) -> list[Suspect]:
        """Not masks on a detected object, which hide nobody."""
        seen = scene.detections.only(self.protected).boxes
        return [
            Suspect(wearer_of(fill.region.box, scene.shape), fill.region.confidence, from_mask=True)
            for fill in fills
            if not (geometry.ioa(fill.region.box[None], seen) >= 0.6).any()
        ]

    def _run(self, experiments: Sequence[Experiment]) -> Iterator[Evidence]:
        by_shape = defaultdict(list)
        for experiment in experiments:
            by_shape[experiment.images.shape[1:]].append(experiment)
        for batch in by_shape.values():
            predictions = self.detector(torch.cat([experiment.images for experiment in batch]))
            for experiment in batch:
                count = len(experiment.images)
                if evidence := experiment.read(predictions[:count]):
                    yield evidence
                predictions = predictions[count:]
