"""The segmenter at work, on the detector's own runtime."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.packing import in_batches
from patchcanary.core.pixels import Pixels, to_tensor
from patchcanary.detectors.graphs import export
from patchcanary.detectors.runtimes import TORCH, runner_for
from patchcanary.repair.segmenter import Segmenter


class PatchFinder:
    def __init__(self, segmenter: Segmenter, detector: Detector) -> None:
        self.segmenter = segmenter.to(detector.device).eval()
        if detector.runtime == TORCH:
            self._run: Callable[[Tensor], Tensor] = segmenter.fused().logits
        else:
            graph = export(segmenter.logits, segmenter, segmenter.padded(torch.zeros(1, 3, 100, 150)))
            run = runner_for(graph, detector.runtime, detector.device)
            self._run = lambda images: run(images)[0]

    def heat(self, pixels: Pixels) -> Tensor:
        """The probability of "patch" on a coarse grid that spans the frame."""
        return self.heats([pixels])[0]

    def heats(self, frames: Sequence[Pixels]) -> list[Tensor]:
        return self.on_windows([to_tensor(self.segmenter.shrink(pixels)) for pixels in frames])

    @torch.no_grad()
    def on_windows(self, images: Sequence[Tensor]) -> list[Tensor]:
        """The same for images that are taken at their own size."""
        return in_batches(self._heats, images)

    def _heats(self, images: Tensor) -> Tensor:
        logits = self.segmenter.cropped(self._run(self.segmenter.padded(images)), images)
        if logits.isnan().any():
            raise PatchcanaryError("the segmenter gave values that are not numbers: fit the guard again")
        return logits.sigmoid()
