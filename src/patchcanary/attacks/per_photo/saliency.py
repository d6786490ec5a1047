"""A patch's best place, by EigenCAM and a grid search (Algorithm 1 of "Enhancing Object Detection Robustness")."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch.overrides import TorchFunctionMode

from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.tensors import resize, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, paste
from patchcanary.protocol.trials import HIDDEN_IOU
from patchcanary.protocol.victims import Victim

_GRID_SIDE, _PLACES_TRIED = 5, 12


@dataclass(frozen=True)
class Search:
    """EigenCAM's (H, W) map, the (N, 4) places that were tried, and the victim's (N,) scores with the patch there."""

    saliency: Floats
    places: Floats
    confidences: Floats

    @property
    def best(self) -> Floats:
        """The (4,) place where the victim scores lowest."""
        return self.places[self.confidences.argmin()]


class _DeepestFeatures(TorchFunctionMode):
    """Keeps the last of the widest feature maps that a convolution reads, so that no adapter need name a layer."""

    features = torch.zeros(1, 0, 1, 1)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args[0]) == 1 and args[0].shape[1] >= self.features.shape[1]:
            self.features = args[0].detach()
        return func(*args, **(kwargs or {}))


def eigen_cam(detector: Detector, pixels: Pixels) -> Floats:
    """An (H, W) saliency map in 0..1: the projection of the deep features on their first singular vector."""
    image = to_tensor(pixels)
    with _DeepestFeatures() as seen:
        # Asking for gradients makes every runtime use PyTorch, where the features can be seen.
        forward.predict(detector, image[None].requires_grad_())
    if not seen.features.numel():
        raise PatchcanaryError(f"{detector.name} has no convolutional features for EigenCAM: use --method advpatch")
    cells = seen.features[0].flatten(1).T.float().cpu()
    projection = cells @ torch.linalg.svd(cells, full_matrices=False).Vh[0]
    projection = (projection * projection.sum().sign()).view(1, *seen.features.shape[2:])
    (height, width), (left, top) = detector.padded_shape(*image.shape[1:]), detector.padding(*image.shape[1:])
    saliency = resize(projection, height, width)[0, top : top + image.shape[1], left : left + image.shape[2]]
    return ((saliency - saliency.min()) / (saliency.max() - saliency.min() + 1e-9)).numpy()


def search_place(detector: Detector, victim: Victim, patch: Pixels, size: Floats) -> Search:
    """Try the patch, at this width and height in pixels, on the most salient points of a grid over the victim."""
    pixels, extent = victim.scene.pixels, geometry.sizes(victim.box)
    saliency = eigen_cam(detector, pixels)
    slack = np.maximum(extent - size, 0.2 * extent)
    steps = np.linspace(-0.5, 0.5, _GRID_SIDE, dtype=np.float32)
    grid = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    places = geometry.around(geometry.centres(victim.box) + grid * slack, size)
    inside = geometry.clip(places, *victim.scene.shape).round().astype(int)
    totals = [saliency[y1:y2, x1:x2].sum() for x1, y1, x2, y2 in inside]
    places = places[np.argsort(totals)[::-1][:_PLACES_TRIED]]
    scenes = (detector.look(paste(pixels, patch, place)) for place in places)
    return Search(saliency, places, np.array([victim.confidence_in(scene.weak, HIDDEN_IOU) for scene in scenes]))


def draw_stages(victim: Victim, search: Search, attacked: Scene, steps: int) -> Pixels:
    """A picture of the algorithm's stages, like the paper's Figure 1, with the result after this many steps."""
    figure = Figure(figsize=(14, 4), dpi=100, layout="compressed")
    scenes = victim.scene, attacked
    before, after = (Verdict("clean", detections=scene.detections, image=scene.pixels) for scene in scenes)
    panels = {
        "Detected": before.plot(),
        "EigenCAM": victim.scene.pixels,
        "Grid search: the victim's score": victim.scene.pixels,
        f"Refined for {steps} steps": after.plot(),
    }
    _, cam, grid, _ = row = figure.subplots(1, 4)
    for axes, (title, pixels) in zip(row, panels.items(), strict=True):
        axes.imshow(pixels)
        axes.set_title(title)
        axes.set_axis_off()
    cam.imshow(search.saliency, cmap="jet", alpha=0.45)
    for axes, (x1, y1, x2, y2) in ((cam, victim.box), (grid, search.best)):
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor="white", linewidth=2))
    points = grid.scatter(*geometry.centres(search.places).T, c=search.confidences, edgecolors="white")
    figure.colorbar(points, shrink=0.6)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
