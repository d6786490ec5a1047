"""Where a patch does most harm: EigenCAM, then a grid search (Algorithm 1 of the second paper)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.ops import boxes as geometry
from patchcanary.training.pasting import paste
from patchcanary.training.tensors import resize, to_pixels, to_tensor
from patchcanary.training.victims import Victim

_GRID, _TRIED = 5, 12


@dataclass(frozen=True)
class Search:
    heat: Tensor
    places: Tensor
    """The (N, 4) places that were tried."""
    confidences: Tensor

    @property
    def best(self) -> Tensor:
        return self.places[self.confidences.argmin()]


class _DeepestFeatures(TorchFunctionMode):
    """Keeps the last of the widest feature maps that a convolution reads, so that no adapter need name a layer."""

    features = torch.zeros(1, 0, 1, 1)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args[0]) == 1 and args[0].shape[1] >= self.features.shape[1]:
            self.features = args[0].detach()
        return func(*args, **(kwargs or {}))


def eigen_cam(detector: Detector, image: Tensor) -> Tensor:
    """(H, W) in 0..1: the deep features' projection on their first singular vector."""
    with _DeepestFeatures() as seen:
        # Asking for gradients makes every runtime use PyTorch, where the features can be seen.
        detector(image[None].clone().requires_grad_())
    if not seen.features.numel():
        raise PatchcanaryError(f"{detector.name} has no convolutional features for EigenCAM: use --method advpatch")
    cells = seen.features[0].flatten(1).T.float().cpu()
    projection = cells @ torch.linalg.svd(cells, full_matrices=False).Vh[0]
    projection = (projection * projection.sum().sign()).view(1, *seen.features.shape[2:])
    (height, width), (left, top) = detector.padded_shape(*image.shape[1:]), detector.padding(*image.shape[1:])
    heat = resize(projection, height, width)[0, top : top + image.shape[1], left : left + image.shape[2]]
    return (heat - heat.min()) / (heat.max() - heat.min() + 1e-9)


def search_place(detector: Detector, victim: Victim, patch: Tensor, size: Tensor) -> Search:
    """Try the patch at the hottest points of a grid over the victim."""
    image = to_tensor(victim.scene.pixels)
    heat = eigen_cam(detector, image)
    slack = (geometry.sizes(victim.box) - size).maximum(0.2 * geometry.sizes(victim.box))
    steps = torch.linspace(-0.5, 0.5, _GRID)
    places = geometry.around(geometry.centres(victim.box) + torch.cartesian_prod(steps, steps) * slack, size)
    inside = geometry.clip(places, *victim.scene.shape).round().int().tolist()
    warmth = torch.stack([heat[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in inside]).nan_to_num(0)
    places = places[warmth.topk(_TRIED).indices]
    scenes = (detector.look(to_pixels(paste(image, patch, place))) for place in places)
    return Search(heat, places, torch.tensor([victim.confidence_in(scene.weak, 0.3) for scene in scenes]))
