"""A PyTorch detector on another runtime, or in half precision."""

import torch
from torch import Tensor

from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.detectors.base import Detector
from patchcanary.detectors.graphs import export
from patchcanary.detectors.runtimes import TORCH, Runner, precision, runner_for


def on_runtime(detector: Detector, runtime: str, half: bool) -> Detector:
    """A copy with another `predict`. Whatever needs gradients still runs in PyTorch."""
    if (runtime, half) == (detector.runtime, detector.half):
        return detector
    if detector.runtime != TORCH or detector.half:
        raise PatchcanaryError(f"{detector.name} was loaded for {detector.runtime}: load it again to change that")
    run = None if runtime == TORCH else _exported(detector, runtime, half)

    def predict(images: Tensor) -> Predictions:
        if images.requires_grad:
            return detector.predict(images)
        if run:
            return Predictions(*run(images))
        with precision(detector.device, half):
            return detector.predict(images)

    moved = detector.with_settings()
    moved.runtime, moved.half, moved.predict = runtime, half, predict  # type: ignore[method-assign]
    return moved


def _exported(detector: Detector, runtime: str, half: bool) -> Runner:
    def outputs(images: Tensor) -> tuple[Tensor, Tensor]:
        predictions = detector.predict(images)
        return predictions.boxes, predictions.scores

    def noise(count: int, shape: tuple[int, int]) -> Tensor:
        shape = detector.fixed_shape or shape
        return torch.rand(count, 3, *shape, generator=torch.Generator().manual_seed(0)).to(detector.device)

    advice = f"{detector.name} cannot be exported for {runtime}: use --runtime torch"
    if not detector.exportable:
        raise PatchcanaryError(advice)
    modules = torch.nn.ModuleList(it for it in vars(detector).values() if isinstance(it, torch.nn.Module))
    try:
        graph = export(outputs, modules, noise(1, (128, 192)), any_size=not detector.fixed_shape)
        run = runner_for(graph, runtime, detector.device, half=half)
        # A trace can freeze the example's shape into the graph and say nothing.
        other = noise(2, (160, 96))
        with torch.no_grad():
            got, wanted = (scores.amax(1).cpu() for _, scores in (run(other), outputs(other)))
        torch.testing.assert_close(got, wanted, atol=0.1 if half else 0.01, rtol=0)
    except PatchcanaryError:
        raise
    except Exception as error:
        raise PatchcanaryError(f"{advice} ({first_line(error)})") from error
    return run
