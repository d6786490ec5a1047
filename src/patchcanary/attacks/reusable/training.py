"""Training a reusable patch on many victims. A `Preset` chooses its patch source, objective and rendering."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from pydantic import BaseModel, Field, model_validator
from torch import Tensor
from torch.utils.data import default_collate

from patchcanary.attacks.objectives import Objective, Worn, decoy, hide, upc
from patchcanary.attacks.reusable import sources
from patchcanary.attacks.reusable.sources import Source, non_printability, total_variation
from patchcanary.attacks.wearing import CENTRED, TRAINING_RENDERINGS, Garment, Placement, Rendering, Wearing
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import disc, resize, seeded, to_pixels, to_tensor
from patchcanary.media.images import read_picture
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels, Shape, Window
from patchcanary.protocol.trials import Victim, victims_of
from patchcanary.repair.regions import Mask, Region

_PIXELS_IN_A_STEP, _MOST_IN_A_STEP = 110_000, 8  # The limits of a batch, in pixels and in windows.
_CHEAP_HEIGHT, _USUAL_GREATEST_HEIGHT = 160, 400
"""By default, training starts on victims of at most the first height in pixels, and ends at the second at most."""
_MOST_ZOOM = 1.5
_OUT_OF_FOCUS_SHARE = 0.3  # In this share of the windows, the patch is blurred.

_LURES = ("dog", "teddy bear", "cat")  # A new patch first imitates one of these classes: see `hide`.
_TCEGA_FIRST_STAGE = 0.8  # The generator gets this share of the training.
_TRAINING_PLACEMENT = Placement(area=(0.22, 0.3), offset=0.03)
_LEAST_HEIGHT, _GREATEST_HEIGHT = 24, 1280


@dataclass(frozen=True)
class Attack:
    """Everything that training needs: a patch source, an objective, and the settings that they were made from."""

    source: Source
    objective: Objective
    preset: "Preset"
    outline: Tensor | None
    """The (1, H, W) opacity of a patch that is not a full square."""
    full_scale_from: float = 0.5
    """The share of the training after which victims of every height are used. Small victims are cheaper."""

    def patch(self) -> Pixels:
        """The finished (h, w, 3 or 4) patch."""
        return to_pixels(self._shaped(self.source.picture().detach()))

    def draw(self, rng: Generator) -> tuple[Tensor, Tensor]:
        """A (3 or 4, h, w) patch to train on, and the part of the loss that does not depend on where it is worn."""
        picture, own_loss = self.source.draw(rng)
        roughness = (self.preset.smoothness * total_variation(picture)).clamp(min=0.1)
        return self._shaped(picture), own_loss + roughness + self.preset.printability * non_printability(picture)

    def _shaped(self, picture: Tensor) -> Tensor:
        return picture if self.outline is None else torch.cat([picture, resize(self.outline, *picture.shape[1:])])


def train_patch(attack: Attack, victims: Sequence[Victim], run: Run, clothes: Sequence[Mask | None] = ()) -> Pixels:
    """Train a reusable patch on windows around the victims. For a garment, `clothes` may give each one's mask."""
    short, tall = np.percentile([victim.box[3] - victim.box[1] for victim in victims], [10, 90])
    shortest, tallest = attack.preset.heights or (min(short, _CHEAP_HEIGHT), min(tall, _USUAL_GREATEST_HEIGHT))

    def loss_at(rng: Generator, spent: float) -> Tensor:
        grown = min(spent / attack.full_scale_from, 1) if attack.full_scale_from else 1
        height = shortest * (tallest / shortest) ** rng.uniform(0, grown)
        shape = 32 * math.ceil(1.1 * height / 32), 32 * math.ceil(0.7 * height / 32)
        count = min(max(_PIXELS_IN_A_STEP // (shape[0] * shape[1]), 2), _MOST_IN_A_STEP)
        patch, penalty = attack.draw(rng)
        samples = []
        for index in rng.integers(len(victims), size=count):
            window = _window_on(victims[index], height, shape, rng)
            samples.append(_worn_in(window, attack, patch, victims[index], clothes[index] if clothes else None, rng))
        images, boxes, masks = default_collate(samples)
        return attack.objective(Worn(images, boxes, masks, rng, spent)) + penalty

    optimise(attack.source, loss_at, run, rate=attack.source.rate, after_step=attack.source.project)
    return attack.patch()


def _window_on(victim: Victim, height: float, shape: Shape, rng: Generator) -> Window:
    """A window of `shape` in which the victim is about `height` pixels tall, or less if they are wide."""
    own_width, own_height = geometry.sizes(victim.box).tolist()
    zoom = min(height / own_height, 1.1 * shape[1] / own_width, _MOST_ZOOM) * rng.uniform(0.9, 1.1)
    centre = geometry.centres(victim.box) + rng.uniform(-8, 8, 2) / zoom
    return Window.around(centre, zoom, shape, victim.scene.shape, mirrored=rng.random() < 0.5)


def _worn_in(
    window: Window, attack: Attack, patch: Tensor, victim: Victim, clothes: Mask | None, rng: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The window's image with the patch on, the victim's box in it, and the patch's opacity."""
    box = geometry.clip(window.from_frame(victim.box), *window.shape)
    rendering = attack.preset.posed(TRAINING_RENDERINGS[attack.preset.rendering])
    if rng.random() < _OUT_OF_FOCUS_SHARE:
        rendering = replace(rendering, blur=0.6, feather=1.0)
    if clothes is not None:
        clothes = Region(geometry.whole(*victim.scene.shape), clothes).seen_in(window)
    placement = attack.preset.wearing(_TRAINING_PLACEMENT, clothes)
    image, mask = placement.draw(to_tensor(victim.scene.cut(window)), patch, box, rendering, rng)
    return rendering.filmed(image, rng), torch.tensor(box), mask


class Preset(BaseModel, frozen=True, allow_inf_nan=False):
    """The settings of an attack, with their limits. Each field is the command-line option of the same name.

    >>> Preset(method="garment", rendering="dull", heights=(60, 400)).is_garment
    True
    """

    method: Literal["advpatch", "torus", "tcega", "naturalistic", "upc", "garment", "camouflage", "decoy"] = "advpatch"
    size: int = Field(default=64, ge=8, le=600)
    """The patch's side in pixels, where no generator sets it."""
    shape: str = "square"
    """`square`, `round`, or a picture whose opaque or white part is the outline."""
    rendering: Literal["sharp", "print-like", "cloth", "dull", "monochrome"] = "print-like"
    heights: tuple[int, int] | None = None
    """The range of the victims' heights in training, in the detector's pixels. By default, about their own."""
    area: float = Field(default=0.25, ge=0.01, le=1)
    """The patch's share of its wearer's box."""
    rotation: float | None = Field(default=None, ge=0, le=180)
    """The largest turn either way, in degrees. By default, the rendering's own."""
    perspective: float | None = Field(default=None, ge=0, le=0.2)
    """The largest move of a corner, as a share of the patch's side. From 0.25 on, the patch could fold over."""
    pieces: int = Field(default=1, ge=1, le=8)
    hat: bool = False
    """Whether a garment has a hat, which no repainting of the body covers."""
    smoothness: float = Field(default=1.5, ge=0)
    printability: float = Field(default=0.01, ge=0)
    wrong_class: str | None = None
    picture: Path | None = None
    """The picture that the patch starts from. UPC also stays near it."""
    generator: Path | None = None
    bound: float = Field(default=4, gt=0)
    """The limit of each value in the generator's latent."""
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _check_combination(self) -> "Preset":
        if self.heights and not _LEAST_HEIGHT <= self.heights[0] <= self.heights[1] <= _GREATEST_HEIGHT:
            raise PatchcanaryError(
                f"--heights takes {_LEAST_HEIGHT} to {_GREATEST_HEIGHT} pixels, the least height first, such as 60 400"
            )
        for name in ("pieces", "area", "rotation", "perspective") if self.is_garment else ():
            if getattr(self, name) != Preset.model_fields[name].default:
                raise PatchcanaryError(f"a garment covers all of the clothes: leave out --{name}")
        if self.hat and not self.is_garment:
            raise PatchcanaryError("--hat is for a garment: add --method garment to `train`, or --garment to `apply`")
        return self

    @property
    def is_garment(self) -> bool:
        """Whether the patch is a tile that covers the clothes."""
        return self.method in ("garment", "camouflage")

    def wearing(self, placement: Placement, clothes: Mask | None = None) -> Wearing:
        """How the patch is worn: a garment over the `clothes`, any other at the `placement` with its own area."""
        if self.is_garment:
            return Garment(clothes, hat=self.hat)
        scale = self.area / CENTRED.area[0]
        return Placement((scale * placement.area[0], scale * placement.area[1]), placement.offset, self.pieces)

    def posed(self, rendering: Rendering) -> Rendering:
        """The rendering with this preset's `rotation` and `perspective`, where they are set."""
        degrees = rendering.degrees if self.rotation is None else self.rotation
        corner_shift = rendering.corner_shift if self.perspective is None else self.perspective
        return replace(rendering, degrees=degrees, corner_shift=corner_shift)

    def read_files(self) -> list[bytes]:
        """The content of the files that the attack reads."""
        outline = None if self.shape in ("square", "round") else Path(self.shape)
        return [path.read_bytes() for path in (self.picture, self.generator, outline) if path]

    def recorded(self) -> dict[str, object]:
        """The settings that are saved in the patch's file."""
        return self.model_dump() | {"shape": Path(self.shape).name}

    def wrong_class_id(self, detector: Detector, class_ids: Sequence[int]) -> int | None:
        """The id of `wrong_class`, which must not be under attack."""
        if self.wrong_class is None:
            return None
        [wrong] = detector.class_ids([self.wrong_class])
        if wrong in class_ids:
            raise PatchcanaryError(f"{self.wrong_class!r} is a class under attack: name another as the wrong class")
        return wrong

    def against(self, detector: Detector, class_ids: Sequence[int], start: Pixels | None = None) -> Attack:
        """The untrained attack on these classes of the detector. It begins from `picture`, or else from `start`."""
        if self.picture:
            start = read_picture(self.picture)
        source = self._source(None if start is None else resize(to_tensor(start)[:3], self.size, self.size))
        return Attack(source, self._objective(detector, class_ids, from_nothing=start is None), self, self._outline())

    def train(
        self,
        attack: Attack,
        victims: Sequence[Victim],
        run: Callable[[str, float], Run],
        clothes: Sequence[Mask | None] = (),
    ) -> Pixels:
        """Train `attack`, in two stages for TC-EGA. `run` makes a stage from its name and its share of the budget."""
        if not isinstance(attack.source, sources.ExpandableGenerator):
            return train_patch(attack, victims, run("Training the patch", 1), clothes)
        train_patch(attack, victims, run("Training the generator", _TCEGA_FIRST_STAGE), clothes)
        second_stage = replace(
            attack,
            source=sources.LatentTile(attack.source),
            objective=lambda worn: attack.objective(replace(worn, spent=1.0)),
            full_scale_from=0,
        )
        return train_patch(second_stage, victims, run("Choosing the latent", 1 - _TCEGA_FIRST_STAGE), clothes)

    def _source(self, start: Tensor | None) -> Source:
        rng = np.random.default_rng(self.seed)
        if (self.method == "naturalistic") != (self.generator is not None):
            raise PatchcanaryError(
                "--generator and --method naturalistic go together: "
                "give an ONNX generator, or make one with `patchcanary attack train-generator`"
            )
        if self.generator:
            return sources.BoundedLatent(*sources.load_generator(self.generator, rng), self.bound)
        if self.method == "tcega":
            with seeded(self.seed):
                return sources.ExpandableGenerator()
        if self.method == "upc":
            if start is None:
                raise PatchcanaryError("UPC stays near a natural picture: give one with --picture")
            return sources.NearPicture(start)
        if start is None:
            start = torch.from_numpy(rng.uniform(0.4, 0.6, (3, self.size, self.size))).float()
        return {"torus": sources.Torus, "camouflage": sources.Camouflage}.get(self.method, sources.FreePixels)(start)

    def _objective(self, detector: Detector, class_ids: Sequence[int], *, from_nothing: bool) -> Objective:
        wrong = self.wrong_class_id(detector, class_ids)
        if self.method == "upc":
            return upc(detector, class_ids, wrong)
        if self.method == "decoy":
            if wrong is not None:
                raise PatchcanaryError("a decoy shows small objects of the attacked class: leave out --as")
            return decoy(detector, class_ids)
        if wrong is not None or not from_nothing:
            return hide(detector, class_ids, wrong_class=wrong)
        names = [name.casefold() for name in detector.class_names]
        lures = [names.index(name) for name in _LURES if name in names and names.index(name) not in class_ids]
        return hide(detector, class_ids, wrong_class=lures[0] if lures else None, fading=True)

    def _outline(self) -> Tensor | None:
        if self.shape == "square":
            return None
        if self.shape == "round":
            return disc()
        if not Path(self.shape).is_file():
            raise PatchcanaryError(f"there is no shape {self.shape!r}: give square, round or a picture of the outline")
        picture = to_tensor(read_picture(Path(self.shape)))
        outline = (picture[3:] if len(picture) == 4 else picture.mean(0, keepdim=True)) > 0.5
        if not outline.any():
            raise PatchcanaryError(f"{self.shape} has no opaque or white part to give the patch its shape")
        return outline.float()


def natural_reference(scenes: Sequence[Scene], class_ids: Sequence[int], wrong_class: int | None) -> Pixels:
    """UPC's default picture: the surest large object of the wrong class, or else of any class that is not attacked."""
    classes = [index for index in range(len(scenes[0].detections.class_names)) if index not in class_ids]
    found = victims_of(scenes, [] if wrong_class is None else [wrong_class]) or victims_of(scenes, classes)
    if not found:
        raise PatchcanaryError("UPC stays near a natural picture, and the photos offer none: give one with --picture")
    best = max(found, key=lambda candidate: candidate.confidence_in(candidate.scene.detections, 0.9))
    return Window(best.box.round(), 128, 128).cut(best.scene.pixels)
