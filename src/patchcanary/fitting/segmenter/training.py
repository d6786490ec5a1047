"""Training the segmenter, on pasted textures and against attackers who study it, and exporting its graph."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.fitting.data.dressing import clothed_in
from patchcanary.fitting.data.textures import Textures, training_patches
from patchcanary.fitting.segmenter.batches import SegmenterBatches
from patchcanary.gradients.loop import Budget, Run, Workspace, claimed, optimise
from patchcanary.gradients.segmenter import SegmenterNetwork
from patchcanary.gradients.tensors import LearnedPicture, in_bfloat16, seeded
from patchcanary.media.sources import digest_of, load_photos, split_photos
from patchcanary.protocol.trials import look_at, victims_of
from patchcanary.repair.segmenter import CELL, SEGMENTER_GRAPH, STRIDE, SegmenterWeights

_RATE = 0.012
_LIFETIMES = 60, 400
"""The range of a patch's mean lifetime, in steps. The segmenter would learn long-lived patches by heart."""
_RADII = 0.15, 0.4
"""How far a pixel may move from its start. A patch that must still fool a detector cannot turn into plain cloth."""
_SELF_ATTACK_STEP = 0.02
_ADVERSARIAL_PATCH_WEIGHT, _OVERLAP_WEIGHT, _BORDER_WEIGHT = 0.04, 0.15, 3
_FINISHING_SHARE = 0.22
_MOST_PHOTOS = 2000


class AdversarialPatches(nn.Module):
    """`count` patches, as (count, 3, H, W), that maximise the loss which the segmenter minimises."""

    starts: Tensor

    def __init__(self, textures: Textures, count: int, rng: Generator) -> None:
        super().__init__()
        self.textures = textures
        self.register_buffer("starts", torch.stack([textures.potent(rng) for _ in range(count)]))
        self.patches = LearnedPicture(self.starts.flatten(0, 1), coarseness=0.25)
        self._optimiser = torch.optim.Adam(self.patches.parameters(), _RATE, (0.8, 0.95), eps=1e-14, maximize=True)
        self._lifetimes = np.geomspace(*_LIFETIMES, count)
        self._radii = torch.linspace(*_RADII, count).view(-1, 1, 1, 1)

    def forward(self) -> Tensor:
        """The patches, with gradients."""
        return self.patches().view_as(self.starts)

    @torch.no_grad()
    def restart_some(self, rng: Generator) -> None:
        """Replace each patch whose lifetime is over."""
        for index in np.flatnonzero(rng.random(len(self.starts)) < 1 / self._lifetimes):
            self.starts[index] = self.patches.pixels.view_as(self.starts)[index] = self.textures.potent(rng)

    @torch.no_grad()
    def step(self) -> None:
        """Learn from the segmenter's last backward pass."""
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.patches.project()
        self.patches.pixels.view_as(self.starts).clamp_(self.starts - self._radii, self.starts + self._radii)


class SegmenterTraining(BaseModel, frozen=True):
    """How the segmenter is trained."""

    rate: float = Field(default=6e-4, gt=0)
    batch: int = Field(default=14, ge=4, le=1024)
    window: int = Field(default=160, ge=32, le=1024, multiple_of=32)
    """The side of a training image, in pixels."""
    adversarial_patches: int = Field(default=3, ge=0, le=256)
    """How many reusable patches train against it. Each adds an image to a batch."""
    adversarial_share: float = Field(default=0.04, ge=0, le=1)
    """SAC's self-adversarial training: in this share of batches, each patch first takes steps to be missed."""
    adversarial_steps: int = Field(default=2, ge=1)
    freeze_statistics: bool = False
    """Keep batch norm's statistics, which a short training on small batches would upset."""

    def finishing(self) -> "SegmenterTraining":
        """The settings of the last steps, with larger windows. Small ones alone leave false masks in mid-frame."""
        rate, batch, window = self.rate / 3, max(self.batch // 3, 5), max(self.window, 288)
        return SegmenterTraining(
            rate=rate, batch=batch, window=window, adversarial_patches=0, adversarial_share=0, freeze_statistics=True
        )


TUNING = SegmenterTraining(rate=1e-4, batch=4, window=256, adversarial_patches=2, freeze_statistics=True)
"""How `fit` tunes a trained segmenter to a user's photos and detector."""


def train_segmenter(
    network: SegmenterNetwork, batches: SegmenterBatches, run: Run, settings: SegmenterTraining
) -> None:
    """Train the network in place, and leave it in evaluation mode."""
    device, count = network.head.weight.device, settings.adversarial_patches
    adversaries = AdversarialPatches(batches.textures, count, np.random.default_rng(run.seed)) if count else None

    def loss_at(rng: Generator, spent: float) -> Tensor:
        images, masks = default_collate([batches.draw(rng) for _ in range(settings.batch)])
        if rng.random() < settings.adversarial_share:
            images = evade(network, images, masks, settings.adversarial_steps)
        if adversaries:
            adversaries.restart_some(rng)
            worn, worn_masks = default_collate([batches.draw(rng, patch) for patch in adversaries()])
            images, masks = torch.cat([images, worn]), torch.cat([masks, worn_masks])
        with in_bfloat16(device, wanted=True):
            logits = network.train(not settings.freeze_statistics)(images)
        loss = mask_loss(logits[: settings.batch], masks[: settings.batch])
        if adversaries:
            loss = loss + _ADVERSARIAL_PATCH_WEIGHT * miss_loss(logits[settings.batch :], masks[settings.batch :])
        return loss

    def after_step(spent: float) -> None:
        if adversaries:
            adversaries.step()

    optimise(network, loss_at, run, rate=settings.rate, after_step=after_step, beside=adversaries)
    network.eval()


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """For (B, H / CELL, W / CELL) logits and (B, H, W) masks: cross-entropy, and Dice loss for the small patches' sake.

    Cells just outside a patch count more, so that masks stay on it and two neighbours do not merge.
    """
    wanted, probabilities = functional.avg_pool2d(masks, CELL), logits.sigmoid()
    nearby = functional.avg_pool2d(wanted, 7, stride=1, padding=3)
    weights = 1 + _BORDER_WEIGHT * nearby * (1 - wanted)
    overlap = (2 * (probabilities * wanted).sum((1, 2)) + 8) / ((probabilities + wanted).sum((1, 2)) + 8)
    return functional.binary_cross_entropy_with_logits(logits, wanted, weights) + _OVERLAP_WEIGHT * (1 - overlap).mean()


def miss_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """The loss on the patches alone. An attacker who maximised the whole loss would make false masks, and not hide."""
    inside = functional.avg_pool2d(masks, CELL) > 0.7
    return ((functional.softplus(-logits) * inside).sum((1, 2)) / inside.sum((1, 2)).clamp(min=1)).mean()


def evade(network: SegmenterNetwork, images: Tensor, masks: Tensor, steps: int) -> Tensor:
    """Change the masked pixels so that the segmenter misses them."""
    network.eval()
    for _ in range(steps):
        images = images.detach().requires_grad_()
        [gradient] = torch.autograd.grad(miss_loss(network(images), masks), images)
        images = (images + _SELF_ATTACK_STEP * gradient.sign() * (masks[:, None] > 0.5)).clamp(0, 1)
    return images.detach()


def make_segmenter(
    data: Sequence[str | Path],
    detector: Detector,
    out: Path,
    *,
    budget: Budget,
    settings: SegmenterTraining,
    size: int = 384,
    start: Path | None = None,
    clothes: Path | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> None:
    """Train a segmenter from a pretrained encoder or from `start`, without the photos that `fit` would keep aside."""
    if out.suffix != ".safetensors":
        raise PatchcanaryError(f"{out} must end in .safetensors")
    if out.exists():
        SegmenterWeights.load(out)  # Refuses any other file, which must not be overwritten.
    with seeded(seed):
        earlier = SegmenterWeights.load(start) if start else None
        network = SegmenterNetwork.from_weights(earlier) if earlier else SegmenterNetwork(size, pretrained=True)
    with claimed(out):
        photos, _ = split_photos(load_photos(data, detector.resize, _MOST_PHOTOS))
        if not photos:
            raise PatchcanaryError("there is no usable photo: give a folder of ordinary photos")
        scenes = look_at(photos, detector, progress)
        clothed = clothed_in(photos, scenes, clothes, victims_of(scenes, range(len(detector.class_names)), per_scene=3))
        textures = Textures(list(training_patches().values()), scenes)
        job = digest_of(photos), network.to_weights(), clothes, settings, budget, seed
        workspace = Workspace(out, job, seed, progress)
        for title, share, stage in (
            ("Training the segmenter", 1 - _FINISHING_SHARE, settings),
            ("Finishing on larger windows", _FINISHING_SHARE, settings.finishing()),
        ):
            batches = SegmenterBatches(scenes, clothed, textures, size=network.size, side=stage.window)
            train_segmenter(network.to(detector.device), batches, workspace.run(title, budget.share(share)), stage)
        network.to_weights().save(out)
        workspace.clear()


def export_graph(path: Path = SEGMENTER_GRAPH) -> None:
    """Write the graph: uint8 (B, H, W, 3) images and the weights in, probability out."""
    # The weights must be trained ones, since the exporter merges inputs whose values are equal.
    network = SegmenterNetwork.from_weights(SegmenterWeights.load())
    # Inputs are named by their place in the state, where batch norm's counters have one too.
    stored = iter(network.stored_tensors())
    names = [next(stored) if tensor.is_floating_point() else name for name, tensor in network.state_dict().items()]
    torch.onnx.export(
        _OnPixels(network).eval(),
        (torch.zeros(1, STRIDE, STRIDE, 3, dtype=torch.uint8),),
        path,
        input_names=["images", *names],
        output_names=["probability"],
        dynamic_axes={
            "images": {0: "batch", 1: "height", 2: "width"},
            "probability": {0: "batch", 1: "rows", 2: "columns"},
        },
        export_params=False,
        do_constant_folding=False,
        opset_version=17,
        dynamo=False,
    )


class _OnPixels(nn.Module):
    def __init__(self, network: SegmenterNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network.logits(pixels.permute(0, 3, 1, 2).float() / 255).sigmoid()
