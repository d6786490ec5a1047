"""The named attacks. Each is a choice of patch source, objective and rendering."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from patchcanary.attacks.generator import load_generator
from patchcanary.attacks.objectives import Objective, camouflage, hide, misclassify
from patchcanary.attacks.sources import BoundedLatent, FreePixels, NearPicture, Source, Torus
from patchcanary.attacks.tcega import ExpandableGenerator, LatentTile
from patchcanary.attacks.training import TRAINING_LOOKS, Attack, train_patch
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.media.images import read_picture
from patchcanary.training.loop import Run
from patchcanary.training.pasting import disc
from patchcanary.training.tensors import resize, seeded
from patchcanary.training.victims import Victim

_LURES = ("dog", "teddy bear", "cat")
_GENERATOR_SHARE = 0.8


class Preset(BaseModel, frozen=True):
    method: Literal["advpatch", "torus", "tcega", "naturalistic", "upc"] = "advpatch"
    size: int = Field(default=64, ge=8, le=600)
    """The patch's side in pixels, where no generator sets it."""
    shape: str = "square"
    """`square`, `round`, or a picture whose opaque or white part is the outline."""
    rendering: Literal["sharp", "print-like", "cloth"] = "print-like"
    pieces: int = Field(default=1, ge=1, le=8)
    smoothness: float = Field(default=1.5, ge=0)
    printability: float = Field(default=0.01, ge=0)
    wrong_class: str | None = None
    picture: Path | None = None
    """What free pixels start from, and what UPC stays near."""
    generator: Path | None = None
    bound: float = Field(default=4, gt=0)
    """Of each value of a generator's latent."""
    seed: int = Field(default=0, ge=0)

    @property
    def files(self) -> list[Path]:
        outline = None if self.shape in ("square", "round") else Path(self.shape)
        return [path for path in (self.picture, self.generator, outline) if path]

    def recorded(self) -> dict[str, object]:
        return self.model_dump() | {"shape": Path(self.shape).name}

    def wrong_class_id(self, detector: Detector, class_ids: Sequence[int]) -> int | None:
        if self.wrong_class is None:
            return None
        [wrong] = detector.class_ids([self.wrong_class])
        if wrong in class_ids:
            raise PatchcanaryError(f"{self.wrong_class!r} is a class under attack: name another as the wrong class")
        return wrong

    def against(self, detector: Detector, class_ids: Sequence[int], start: Tensor | None = None) -> Attack:
        """The attack, or its first stage. `start` stands in for `picture`."""
        if self.picture:
            start = read_picture(self.picture)
        attack = Attack(
            self._source(None if start is None else resize(start[:3].float(), self.size, self.size)),
            self._objective(detector, class_ids, from_nothing=start is None),
            TRAINING_LOOKS[self.rendering],
            smoothness=self.smoothness,
            printability=self.printability,
            outline=self._outline(),
        )
        return replace(attack, placement=replace(attack.placement, pieces=self.pieces))

    def train(self, attack: Attack, victims: Sequence[Victim], run: Callable[[str, float], Run]) -> Tensor:
        """Run every stage of `attack`. `run` takes a stage's name and its share of the budget."""
        return [train_patch(stage, victims, run(name, share)) for name, share, stage in self._stages(attack)][-1]

    def _stages(self, attack: Attack) -> Iterator[tuple[str, float, Attack]]:
        if not isinstance(attack.source, ExpandableGenerator):
            yield "Training the patch", 1, attack
            return
        yield "Training the generator", _GENERATOR_SHARE, attack
        second = replace(
            attack,
            source=LatentTile(attack.source),
            objective=lambda worn: attack.objective(replace(worn, spent=1.0)),
            full_scale_from=0,
        )
        yield "Choosing the latent", 1 - _GENERATOR_SHARE, second

    def _source(self, start: Tensor | None) -> Source:
        rng = np.random.default_rng(self.seed)
        if (self.method == "naturalistic") != (self.generator is not None):
            raise PatchcanaryError(
                "--generator and --method naturalistic go together: "
                "give an ONNX generator, or make one with `patchcanary attack train-generator`"
            )
        if self.generator:
            return BoundedLatent(*load_generator(self.generator, rng), self.bound)
        if self.method == "tcega":
            with seeded(self.seed):
                return ExpandableGenerator()
        if self.method == "upc":
            if start is None:
                raise PatchcanaryError("UPC stays near a natural picture: give one with --picture")
            return NearPicture(start)
        if start is None:
            start = torch.from_numpy(rng.uniform(0.4, 0.6, (3, self.size, self.size))).float()
        return Torus(start) if self.method == "torus" else FreePixels(start)

    def _objective(self, detector: Detector, class_ids: Sequence[int], *, from_nothing: bool) -> Objective:
        wrong = self.wrong_class_id(detector, class_ids)
        if self.method == "upc":
            return camouflage(detector, class_ids, wrong)
        if wrong is not None:
            return misclassify(detector, class_ids, wrong)
        names = [name.casefold() for name in detector.class_names]
        lures = [names.index(name) for name in _LURES if name in names and names.index(name) not in class_ids]
        return hide(detector, class_ids, lure=lures[0] if lures and from_nothing else None)

    def _outline(self) -> Tensor | None:
        if self.shape == "square":
            return None
        if self.shape == "round":
            return disc()
        if not Path(self.shape).is_file():
            raise PatchcanaryError(f"there is no shape {self.shape!r}: give square, round or a picture of the outline")
        picture = read_picture(Path(self.shape))
        outline = (picture[3:] if len(picture) == 4 else picture.mean(0, keepdim=True)) > 0.5
        if not outline.any():
            raise PatchcanaryError(f"{self.shape} has no opaque or white part to give the patch its shape")
        return outline.float()
