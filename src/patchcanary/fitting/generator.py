"""Making the small generator that the Naturalistic attack can use."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patchcanary.attacks.generator import load_generator, train_generator
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.fitting.textures import crop_of
from patchcanary.media.photos import digest_of, load_photos
from patchcanary.ops.pixels import shrink
from patchcanary.ops.sampling import pick
from patchcanary.training.loop import Budget
from patchcanary.training.workspace import Workspace


def make_generator(
    data: Sequence[str | Path], out: Path, budget: Budget, seed: int = 0, progress: Progress = no_progress
) -> None:
    if out.suffix != ".safetensors":
        raise PatchcanaryError(f"{out} must end in .safetensors")
    if out.exists():
        load_generator(out, np.random.default_rng(0))  # Refuses any other file, which must not be overwritten.
    photos = load_photos(data, lambda pixels: shrink(pixels, 256))
    if not photos:
        raise PatchcanaryError("there is no usable picture: give a folder of pictures")
    workspace = Workspace(out, (digest_of(photos), budget, seed), seed, progress)
    train_generator(
        lambda rng: crop_of(pick(photos, rng).pixels, rng), workspace.run("Training the generator", budget), out
    )
    workspace.clear()
