"""Training the segmenter, on pasted textures and against attackers who study it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from numpy.random import Generator
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.shipped import shipped_patches
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.fitting.album import Album
from patchcanary.fitting.darkroom import Dice, photographed
from patchcanary.fitting.sparring import Sparring
from patchcanary.fitting.studio import Studio
from patchcanary.fitting.textures import Textures
from patchcanary.media.photos import digest_of, load_photos, look_at, split_photos
from patchcanary.repair.encoder import load_pretrained
from patchcanary.repair.segmenter import CELL, Segmenter, SegmenterShape
from patchcanary.training.loop import Budget, Run, optimise
from patchcanary.training.tensors import seeded
from patchcanary.training.workspace import Workspace

_SELF_ATTACK_STEP, _SPARRING_WEIGHT = 0.02, 0.06


class Regimen(BaseModel, frozen=True):
    batch: int = Field(default=10, ge=4, le=1024)
    window: int = Field(default=192, ge=32, le=1024, multiple_of=32)
    """The side of a training image."""
    sparring: int = Field(default=0, ge=0, le=256)
    """How many reusable patches train against it. Each adds two images to a batch."""
    adversarial_share: float = Field(default=0.04, ge=0, le=1)
    """SAC's self-adversarial training: in this share of batches, each patch first takes steps to be missed."""
    adversarial_steps: int = Field(default=2, ge=1)


def train_segmenter(
    segmenter: Segmenter,
    scenes: Sequence[Scene],
    textures: Textures,
    run: Run,
    *,
    rate: float,
    regimen: Regimen = Regimen(),  # noqa: B008
    tuning: bool = False,
) -> None:
    """In `tuning`, batch norm keeps its statistics: small batches would upset those of a long training."""
    device = segmenter.head.weight.device
    studio = Studio(Album(scenes, segmenter.shape.size, device), textures, regimen.window, regimen.batch, device)
    sparring = Sparring(studio, regimen.sparring) if regimen.sparring else None

    def loss_at(rng: Generator, spent: float) -> Tensor:
        dice = Dice(rng, device)
        images, masks = studio.shoot(dice, rng)
        if rng.random() < regimen.adversarial_share:
            images = evade(segmenter, images, masks, regimen.adversarial_steps)
        if sparring:
            images, masks = map(torch.cat, zip((images, masks), sparring.shoot(dice, rng), strict=True))
        # Straight through, since compression has no gradient to teach the sparring patches.
        images = images + (photographed(images.detach(), dice) - images.detach())
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            logits, plain = segmenter.train(not tuning)(images).float(), regimen.batch
        loss = mask_loss(logits[:plain], masks[:plain])
        return loss + _SPARRING_WEIGHT * miss_loss(logits[plain:], masks[plain:]) if sparring else loss

    def after_step(spent: float) -> None:
        if sparring:
            sparring.learn()

    optimise(segmenter, loss_at, run, rate=rate, after_step=after_step, beside=sparring or studio)
    segmenter.eval()


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy, and an overlap term in which a small patch counts as much as a large one."""
    wanted, heat = functional.avg_pool2d(masks, CELL), logits.sigmoid()
    overlap = (2 * (heat * wanted).sum((1, 2)) + 8) / ((heat + wanted).sum((1, 2)) + 8)
    return functional.binary_cross_entropy_with_logits(logits, wanted) + 0.15 * (1 - overlap).mean()


def miss_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """On the patches alone. An attacker who climbed the whole loss would make false masks, and not hide."""
    inside = functional.avg_pool2d(masks, CELL) > 0.7
    return ((functional.softplus(-logits) * inside).sum((1, 2)) / inside.sum((1, 2)).clamp(min=1)).mean()


def evade(segmenter: Segmenter, images: Tensor, masks: Tensor, steps: int) -> Tensor:
    """Change the masked pixels so that the segmenter misses them."""
    segmenter.eval()
    for _ in range(steps):
        images = images.detach().requires_grad_()
        [gradient] = torch.autograd.grad(miss_loss(segmenter(images), masks), images)
        images = (images + _SELF_ATTACK_STEP * gradient.sign() * (masks[:, None] > 0.5)).clamp(0, 1)
    return images.detach()


def make_segmenter(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    *,
    shape: SegmenterShape,
    regimen: Regimen,
    budget: Budget,
    start: Path | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> None:
    """From a pretrained encoder, or on from `start`. It leaves out the photos that `fit` would keep aside."""
    if out.suffix != ".safetensors":
        raise PatchcanaryError(f"{out} must end in .safetensors")
    if out.exists():
        Segmenter.load(out)  # Refuses any other file, which must not be overwritten.
    with seeded(seed):
        segmenter = (Segmenter.load(start) if start else Segmenter(shape)).to(detector.device)
    if not start:
        load_pretrained(segmenter.encoder)
    photos, _ = split_photos(load_photos(data, detector.resize))
    if not photos:
        raise PatchcanaryError("there is no usable photo: give a folder of ordinary photos")
    workspace = Workspace(
        out, (digest_of(photos), segmenter.shape, segmenter.tensors(), regimen, budget, seed), seed, progress
    )
    scenes = look_at(photos, detector, progress)
    textures = Textures(list(shipped_patches().values()))
    run = workspace.run("Training the segmenter", budget)
    train_segmenter(segmenter, scenes, textures, run, rate=8e-4 if start else 1.5e-3, regimen=regimen)
    segmenter.save(out)
    workspace.clear()
