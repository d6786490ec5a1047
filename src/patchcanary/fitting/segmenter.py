"""Training the segmenter, on pasted textures and against itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.placement import Placement
from patchcanary.attacks.shipped import shipped_patches
from patchcanary.core import boxes as geometry
from patchcanary.core.chance import seeded
from patchcanary.core.detector import Detector
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.pixels import Pixels, through_jpeg, to_pixels, to_tensor
from patchcanary.core.scenes import Scene
from patchcanary.core.training import Budget, Progress, Run, no_progress, optimise
from patchcanary.core.windows import Window
from patchcanary.core.workspace import Workspace
from patchcanary.fitting.textures import Textures, any_rendering, card, cut_out, recolour
from patchcanary.media.photos import digest_of, load_photos, look_at, split_photos
from patchcanary.repair.segmenter import Segmenter, SegmenterShape

_BATCH = 8
_CROP_SHARE = 0.5
_WORN = Placement(area=(0.1, 0.4), offset=0.15)


@dataclass(frozen=True)
class SelfAttack:
    """SAC's self-adversarial training: in a `share` of batches, each patch first climbs the segmenter's own loss."""

    share: float = 0.04
    steps: int = 2
    step_size: float = 0.03


def train_segmenter(
    segmenter: Segmenter,
    scenes: Sequence[Scene],
    textures: Textures,
    run: Run,
    *,
    rate: float,
    self_attack: SelfAttack = SelfAttack(),
) -> None:
    photos = [segmenter.shrink(scene.pixels) for scene in scenes]
    side = 32 * max(round(_CROP_SHARE * segmenter.shape.size / 32), 1)

    def loss_at(rng: Generator, spent: float) -> Tensor:
        picks = rng.integers(len(scenes), size=_BATCH)
        samples = [_sample(scenes[pick], photos[pick], textures, side, rng) for pick in picks]
        images, masks = (torch.stack(column) for column in zip(*samples, strict=True))
        if rng.random() < self_attack.share:
            images = evade(segmenter, images, masks, self_attack)
        return mask_loss(segmenter.train(), images, masks)

    optimise(segmenter, loss_at, run, rate=rate)
    segmenter.eval()


def mask_loss(segmenter: Segmenter, images: Tensor, masks: Tensor) -> Tensor:
    logits = segmenter(images)
    return functional.binary_cross_entropy_with_logits(logits, functional.adaptive_avg_pool2d(masks, logits.shape[1:]))


def evade(segmenter: Segmenter, images: Tensor, masks: Tensor, attack: SelfAttack) -> Tensor:
    """Change the masked pixels so that the segmenter misses them."""
    segmenter.eval()
    for _ in range(attack.steps):
        images = images.detach().requires_grad_()
        [gradient] = torch.autograd.grad(mask_loss(segmenter, images, masks), images)
        images = (images + attack.step_size * gradient.sign() * (masks[:, None] > 0.5)).clamp(0, 1)
    return images.detach()


def _sample(scene: Scene, photo: Pixels, textures: Textures, side: int, rng: Generator) -> tuple[Tensor, Tensor]:
    height, width = photo.shape[:2]
    large = scene.detections.boxes[geometry.areas(scene.detections.boxes) > (0.05 * max(scene.shape)) ** 2]
    if len(large) and rng.random() < 0.7:
        spot = _WORN.box_on(large[rng.integers(len(large))] * height / scene.shape[0], rng, _aspect(rng))
    else:
        spot = _anywhere((height, width), side, rng)
    zoom = min(1.5 ** rng.uniform(-0.7, 1), 0.9 * side / float(geometry.sizes(spot).max()))
    aim = geometry.centres(spot) + torch.tensor(rng.uniform(-0.3, 0.3, 2) * side / zoom, dtype=torch.float32)
    window = Window.around(aim, zoom, (side, side), (height, width))
    image, mask = window.cut(photo), torch.zeros(side, side)
    if rng.random() < 0.6:
        image = recolour(image, rng, saturation=(0.7, 1.7))
    extra = [_anywhere((side, side), side // 2, rng)] if rng.random() < 0.3 else []
    for box in (window.from_frame(spot), *extra):
        kind, rendering = rng.random(), any_rendering(rng, 0.6)
        if kind < 0.72:
            texture = textures.hostile(rng) if kind < 0.3 else textures.picture(rng)
            image, opacity = rendering.draw(image, cut_out(texture, rng), box, rng)
            mask = mask.maximum(opacity)
        elif kind < 0.8:
            # The same edges around a plain sheet, so that an edge alone means nothing.
            image, opacity = rendering.draw(image, cut_out(card(rng), rng), box, rng)
            mask = mask * (1 - opacity)
    if rng.random() < 0.4:
        image = to_tensor(through_jpeg(to_pixels(image), int(rng.integers(65, 96))))
    return (image.flip(2), mask.flip(1)) if rng.random() < 0.5 else (image, mask)


def _anywhere(shape: tuple[int, int], side: int, rng: Generator) -> Tensor:
    centre = torch.tensor(rng.uniform(0, shape[::-1]), dtype=torch.float32)
    return geometry.around(centre, side * 0.1 * 6 ** rng.random() * torch.tensor([_aspect(rng), 1.0]))


def _aspect(rng: Generator) -> float:
    return 1.0 if rng.random() < 0.6 else 2 ** rng.uniform(-1, 1)


def make_segmenter(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    *,
    shape: SegmenterShape,
    self_attack: SelfAttack,
    budget: Budget,
    start: Path | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> None:
    """From nothing, or on from `start`. It leaves out the photos that `fit` would keep aside from the same data."""
    if out.suffix != ".safetensors":
        raise PatchcanaryError(f"{out} must end in .safetensors")
    if out.exists():
        Segmenter.load(out)  # Refuses any other file, which must not be overwritten.
    with seeded(seed):
        segmenter = (Segmenter.load(start) if start else Segmenter(shape)).to(detector.device)
    photos, _ = split_photos(load_photos(data, detector.resize))
    if not photos:
        raise PatchcanaryError("there is no usable photo: give a folder of ordinary photos")
    workspace = Workspace(
        out, (digest_of(photos), segmenter.shape, segmenter.tensors(), self_attack, budget, seed), seed, progress
    )
    scenes = look_at(photos, detector, progress)
    textures = Textures(list(shipped_patches().values()), scenes)
    run = workspace.run("Training the segmenter", budget)
    train_segmenter(segmenter, scenes, textures, run, rate=2e-3 if start else 3e-3, self_attack=self_attack)
    segmenter.save(out)
    workspace.clear()
