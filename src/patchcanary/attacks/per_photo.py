"""Fitting a patch to one photo, and testing it against fresh random draws of a defence.

Its best place is found by EigenCAM and a grid search (Algorithm 1 of "Enhancing Object Detection Robustness")."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.random import Generator
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patchcanary.attacks.applier import trials
from patchcanary.attacks.objectives import Worn
from patchcanary.attacks.reusable.training import Attack, Preset
from patchcanary.attacks.wearing import SHARP, Placement, Places
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence, Verdict
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.loop import Run, optimise
from patchcanary.gradients.tensors import resize, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, paste
from patchcanary.protocol.trials import HIDDEN_IOU, Trial, Victim, is_disguised, is_hidden

_STEPS_BETWEEN_TRIES = 5
_REHEARSALS = 6  # The attacker stops once the patch passes this many draws of the defence in a row.

_GRID_SIDE, _PLACES_TRIED = 5, 12


@dataclass(frozen=True)
class Attempt:
    """The photo, at the detector's size, with the finished patch on. `succeeded` is the attacker's own judgement."""

    trial: Trial
    steps: int
    succeeded: bool


class Passes(NamedTuple):
    """The draws that leave the victim hidden with no alarm, and those among them with no box in `missed` either."""

    no_alarm: int
    no_box: int


def photo_preset(**settings: object) -> Preset:
    """The benchmark's patch for one photo: finer and rougher than one that must survive a print."""
    return Preset.model_validate({"size": 96, "smoothness": 0.2, "rendering": "sharp"} | settings)


def places_on(victim: Victim, area: float = 0.25, pieces: int = 1) -> Places:
    """The benchmark's place for a patch with this share of the victim's box, in the scene's pixels."""
    return Places(Placement(area=(area, area), pieces=pieces).boxes_on(victim.box, np.random.default_rng(0)))


def attack_photo(
    attack: Attack,
    detector: Detector,
    victim: Victim,
    places: Places,
    run: Run,
    *,
    defence: Defence | None = None,
    under: float | None = None,
    wrong_class: int | None = None,
) -> Attempt:
    """Train until the victim is hidden and, if asked, passes the `defence`, scores `under` and gets `wrong_class`."""
    victim = replace(victim, scene=replace(victim.scene, source=victim.scene.pixels))
    image, box = to_tensor(victim.scene.pixels), torch.tensor(victim.box)
    tries, rehearsal = trials(detector, [victim], placement=places), np.random.default_rng([run.seed, 1])
    calls, succeeded, source = itertools.count(), False, attack.source

    def loss_at(rng: Generator, spent: float) -> Tensor:
        patch, penalty = attack.draw(rng)
        dressed, mask = places.draw(image, patch, victim.box, SHARP, rng)
        return attack.objective(Worn(dressed[None], box[None], mask[None], rng, spent)) + penalty

    def works(scene: Scene) -> bool:
        faint = under is None or victim.confidence_in(scene.weak, HIDDEN_IOU) < under
        disguised = wrong_class is None or is_disguised(victim, scene.detections, wrong_class)
        rehearsals = (
            (passes(defence, victim, scene, 1, rehearsal).no_box for _ in range(_REHEARSALS)) if defence else ()
        )
        return is_hidden(victim, scene.detections) and faint and disguised and all(rehearsals)

    def until() -> bool:
        nonlocal succeeded
        step = next(calls)
        # A try costs about as much as a step, so tries become rarer in a long attack.
        is_due = step % (_STEPS_BETWEEN_TRIES * (1 + step // 100)) == 0
        succeeded = is_due and works(tries.of(attack.patch()).scene)
        return succeeded

    steps = optimise(source, loss_at, run, rate=source.rate, after_step=source.project, until=until)
    trial = tries.of(attack.patch())
    return Attempt(trial, steps, succeeded or works(trial.scene))


def passes(defence: Defence, victim: Victim, scene: Scene, draws: int, rng: Generator) -> Passes:
    """Count how often the attacked `scene` passes in this many fresh draws of the defence."""
    if not is_hidden(victim, scene.detections):
        return Passes(0, 0)
    quiet = [verdict for _ in range(draws) if not (verdict := defence.judge(scene, rng)).attacked]
    reported = (verdict.detections + verdict.missed for verdict in quiet)
    in_scene = (found.with_boxes(scene.from_source(found.boxes)) for found in reported)
    return Passes(len(quiet), sum(is_hidden(victim, found) for found in in_scene))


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
