"""PyTorch as a runtime: a detector's `predict`, or an ONNX graph, on NumPy images."""

import copy
import warnings
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors.graphs import as_module
from patchcanary.detectors.runtimes import Runner
from patchcanary.ops.pixels import Pixels

if TYPE_CHECKING:
    from patchcanary.detectors.base import Detector


@torch.no_grad()
def infer(detector: "Detector", images: Pixels) -> Predictions:
    """From (B, H, W, 3) uint8 images to float32 tensors on the CPU."""
    with _precision(detector.device, detector.half):
        predictions = detector.predict(as_input(torch.from_numpy(images).to(detector.device)))
    return Predictions(predictions.boxes.float().cpu(), predictions.scores.float().cpu())


def as_input(images: Tensor) -> Tensor:
    """From (B, H, W, 3) uint8 to (B, 3, H, W) in 0..1."""
    # The permuted view has its channels last, which convolutions are quickest with.
    return images.permute(0, 3, 1, 2).float().div_(255)


def pick_device(name: str | None) -> str:
    """The device of this name, once it has been tried. With no name, CUDA where it is present."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PatchcanaryError(f"device {name!r} cannot be used ({first_line(error)}): try --device cpu") from error
    return str(device)


def cpu_has_half() -> bool:
    """Whether this CPU has bfloat16 arithmetic."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def with_own_networks(detector: "Detector") -> "Detector":
    """A copy of a detector whose networks can be changed."""
    other = copy.copy(detector)
    vars(other).update(copy.deepcopy(_networks(detector)))
    return other


def convolutions(detector: "Detector") -> list[nn.Conv2d]:
    """The convolutions of a detector's networks. One with a single output only decodes boxes, and is left out."""
    layers = nn.ModuleDict(_networks(detector)).modules()
    return [layer for layer in layers if isinstance(layer, nn.Conv2d) and layer.out_channels > 1]


def _networks(detector: "Detector") -> dict[str, nn.Module]:
    return {name: value for name, value in vars(detector).items() if isinstance(value, nn.Module)}


class Differentiable(nn.Module):
    """An ONNX graph as a function from a tensor to all its outputs, in float32."""

    def __init__(self, graph: Any, device: str) -> None:
        super().__init__()
        self.converted, self.device = as_module(graph).float().to(device), device

    def forward(self, batch: Tensor) -> list[Tensor]:
        # onnx2torch indexes in a way that PyTorch warns of.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            outputs = self.converted(batch.to(self.device).float())
        return [output.float() for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]


def runner_for(graph: Any, device: str, half: bool) -> Runner:
    """An ONNX graph as a function of NumPy arrays."""
    function = Differentiable(graph, device)

    @torch.no_grad()
    def run(batch: Any) -> list[Any]:
        with _precision(device, half):
            return [it.cpu().numpy() for it in function(torch.from_numpy(batch))]

    return run


def _precision(device: str, half: bool) -> AbstractContextManager[Any]:
    kind = torch.device(device).type
    return torch.autocast(kind, torch.float16 if kind == "cuda" else torch.bfloat16, enabled=half)
