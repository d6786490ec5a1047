"""Train the autoencoder of the rival NutNet: to reconstruct clean blocks, and to fail on noise and on patches.

It learns from the same textures as our own segmenter, so that the comparison is of the methods.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.wearing import MONOCHROME
from patchcanary.baselines.nutnet import BLOCK, SIDE, Autoencoder, blocks_of
from patchcanary.core.detections import Detections, Scene
from patchcanary.fitting.data.augmentation import log_uniform
from patchcanary.fitting.data.dressing import wear_patch
from patchcanary.fitting.data.textures import Textures, training_patches
from patchcanary.gradients.loop import Budget, Run, optimise
from patchcanary.gradients.tensors import seeded, to_pixels, to_tensor
from patchcanary.media.sources import load_photos
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, Window, resize, shrink, through_jpeg
from patchcanary.ops.sampling import pick

PHOTO_SIDE, WINDOW = 640, 240
WINDOWS, STEPS = 6000, 12000
CLEAN_IN_A_STEP, PATCHED_IN_A_STEP = 192, 64
BOUNDARY = 0.125
"""The mean squared error that training keeps clean blocks under, and the others over: the original's threshold."""


def draw_blocks(scenes: Sequence[Scene], textures: Textures, rng: Generator) -> tuple[Pixels, Pixels]:
    """The clean blocks and the patched blocks of one window, as the autoencoder will be shown them."""
    scene = pick(scenes, rng)
    centre = rng.uniform(0.2, 0.8, 2) * scene.shape[::-1]
    window = Window.around(
        centre, log_uniform(rng, 0.8, 1.6), (WINDOW, WINDOW), scene.shape, mirrored=rng.random() < 0.5
    )
    box = geometry.around(rng.uniform(0.3, 0.7, 2) * WINDOW, log_uniform(rng, 40, 240))
    texture = textures.naturalistic(rng) if rng.random() < 0.1 else textures.hostile(rng)
    image, opacity = wear_patch(to_tensor(scene.cut(window)), texture, box, rng)
    pixels = to_pixels(MONOCHROME.filmed(image, rng) if rng.random() < 0.15 else image)
    if rng.random() < 0.6:
        pixels = through_jpeg(pixels, int(rng.integers(40, 90)))
    side = WINDOW * SIDE // PHOTO_SIDE
    blocks = blocks_of(resize(np.dstack([pixels, to_pixels(opacity[None])]), side, side)).reshape(-1, BLOCK, BLOCK, 4)
    covered = blocks[..., 3].mean((1, 2)) / 255
    return blocks[covered == 0, ..., :3], blocks[covered > 0.6, ..., :3]


def train(clean: Pixels, patched: Pixels) -> Autoencoder:
    """On (N, BLOCK, BLOCK, 3) blocks of each kind."""
    with seeded(0):
        autoencoder = Autoencoder()
    is_patched = (torch.arange(CLEAN_IN_A_STEP + PATCHED_IN_A_STEP) >= CLEAN_IN_A_STEP).float()

    def loss_at(rng: Generator, spent: float) -> Tensor:
        drawn = clean[rng.integers(len(clean), size=CLEAN_IN_A_STEP)]
        blocks = np.concatenate([drawn, patched[rng.integers(len(patched), size=PATCHED_IN_A_STEP)]])
        errors = autoencoder.errors(blocks).square().mean((1, 2, 3))
        separation = functional.binary_cross_entropy_with_logits(2 * (errors / BOUNDARY + 1e-3).log(), is_patched)
        return errors[:CLEAN_IN_A_STEP].mean() + separation

    optimise(autoencoder, loss_at, Run("Training NutNet", Budget(steps=STEPS)), rate=6e-3)
    return autoencoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("photos", nargs="+")
    given = parser.parse_args()
    photos, nothing = load_photos(given.photos, lambda pixels: shrink(pixels, PHOTO_SIDE)), Detections.none()
    scenes = [Scene(photo.pixels, nothing, nothing, photo.pixels) for photo in photos]
    textures, rng = Textures(list(training_patches().values()), scenes), np.random.default_rng(0)
    drawn = [draw_blocks(scenes, textures, rng) for _ in range(WINDOWS)]
    autoencoder = train(*map(np.concatenate, zip(*drawn, strict=True)))
    given.out.write_bytes(safetensors.torch.save(autoencoder.state_dict()))


if __name__ == "__main__":
    main()
