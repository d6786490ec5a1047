"""`attack image`: a patch for each photo."""

import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from patchcanary.adversary.evasion import PARTS, evading
from patchcanary.adversary.one_photo import Attempt, attack_photo, dressed, passes, places_on
from patchcanary.attacks.presets import Preset
from patchcanary.attacks.saliency import Search, search_place
from patchcanary.attacks.shipped import starting_patch
from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.core.verdict import Verdict
from patchcanary.detectors.base import Detector
from patchcanary.evaluation.protocol import Outcome, grey_card, is_disguised, is_hidden, noise_card, outcome_of
from patchcanary.guard.fingerprint import identity
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.photos import Photo, digest_of, load_photos
from patchcanary.media.sources import Frame
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.redteam.patch_file import write_patch
from patchcanary.training.loop import Budget, Run
from patchcanary.training.tensors import to_tensor
from patchcanary.training.victims import Victim
from patchcanary.training.workspace import Workspace

_GROWTH, _MOST_GROWTHS = 1.1, 7

log = logging.getLogger(__name__)


class Result(BaseModel):
    source: str
    output: str
    outcome: Outcome
    hidden_by_noise: bool
    misclassified: bool | None
    steps: int
    area: float
    """The patch's share of the victim's box."""
    confidence_before: float
    confidence_after: float
    draws: int = 0
    passed: int = 0
    """Fresh draws of the defence in which the victim stayed hidden with no alarm."""


@dataclass(frozen=True)
class PhotoAttack:
    detector: Detector
    class_ids: Sequence[int]
    preset: Preset
    steps: int = 100
    area: float = 0.25
    salient: bool = False
    """Find the place by EigenCAM and a grid search."""
    defence: Defence | None = None
    evade: Sequence[str] = PARTS
    grow_under: float | None = None
    """Section 4.9: enlarge the patch by a tenth and start again, until the victim scores under this."""
    draws: int = 10

    def run(
        self, names: Sequence[str | Path], out: Path, key: object, progress: Progress = no_progress
    ) -> Iterator[Result]:
        """After a kill, a call with the same settings and the same `key` for the defence goes on."""
        self.preset.against(self.detector, self.class_ids, starting_patch())
        photos, folder = load_photos(names, self.detector.resize), OutputFolder(out)
        settings = vars(self) | {"detector": identity(self.detector), "defence": key}
        files = [path.read_bytes() for path in self.preset.files]
        workspace = Workspace(out / "attack", (digest_of(photos), settings, files), self.preset.seed, progress)
        without_victim = 0
        for index, photo in enumerate(photos):
            if not (saved := workspace.folder / f"{index}.json").exists():
                if not (victims := self.detector.look(photo.pixels).victims(self.class_ids)):
                    without_victim += 1
                    continue
                run = Run(
                    f"Photo {index + 1} of {len(photos)}",
                    Budget(steps=self.steps),
                    self.preset.seed + index,
                    None,
                    progress,
                )
                write_atomically(saved, self._attack(photo, victims[0], folder, run).model_dump_json().encode())
            yield Result.model_validate_json(saved.read_bytes())
        workspace.clear()
        if without_victim == len(photos):
            raise PatchcanaryError("no photo shows a clear, large object to attack: give other photos, or --target")
        if without_victim:
            log.info(
                "Skipped %d of %d photos, which show no clear, large object to attack", without_victim, len(photos)
            )

    def _attack(self, photo: Photo, victim: Victim, folder: OutputFolder, run: Run) -> Result:
        detector, steps, search = self.detector, 0, None
        wrong = self.preset.wrong_class_id(detector, self.class_ids)
        for growth in range(1 if self.grow_under is None else _MOST_GROWTHS + 1):
            area = self.area * _GROWTH ** (2 * growth)
            attack = self.preset.against(detector, self.class_ids, starting_patch())
            attack = replace(attack, objective=evading(self.defence, self.evade)) if self.defence else attack
            places = places_on(victim, area, self.preset.pieces)
            if self.salient:
                search = search_place(detector, victim, attack.patch(), geometry.sizes(places[0]))
                places = [search.best, *places[1:]]
            rehearsed = self.defence if self.grow_under is None else None
            attempt = attack_photo(
                attack, detector, victim, places, run, defence=rehearsed, under=self.grow_under, wrong_class=wrong
            )
            steps += attempt.steps
            if attempt.succeeded:
                break
        by_card, by_noise = (
            is_hidden(victim, dressed(detector, victim, control(attack.patch()), places)[0].detections)
            for control in (grey_card, noise_card)
        )
        pictures = {".png": attempt.scene.pixels} | (
            {".stages.png": _stages(victim, search, attempt)} if search else {}
        )
        output = folder.save(Frame(photo.source, photo.index), pictures)[0]
        settings = self.preset.recorded() | {"detector": Path(detector.name).name, "seed": run.seed, "steps": steps}
        settings |= {"method": "saliency"} if self.salient else {}
        settings |= {"places": [it.tolist() for it in places], "evades": list(self.evade) if self.defence else []}
        write_patch(output, to_tensor(attempt.scene.pixels), settings)
        fresh = np.random.default_rng([run.seed, 2])
        return Result(
            source=photo.name.encode(errors="replace").decode(),
            output=str(output),
            outcome=outcome_of(is_hidden(victim, attempt.scene.detections), by_card),
            hidden_by_noise=by_noise and not by_card,
            misclassified=None if wrong is None else is_disguised(victim, attempt.scene.detections, wrong),
            steps=steps,
            area=round(area, 3),
            confidence_before=round(victim.confidence_in(victim.scene.weak, 0.3), 4),
            confidence_after=round(victim.confidence_in(attempt.scene.weak, 0.3), 4),
            draws=self.draws if self.defence else 0,
            passed=passes(self.defence, victim, attempt.scene, self.draws, fresh) if self.defence else 0,
        )


def _stages(victim: Victim, search: Search, attempt: Attempt) -> Pixels:
    """Figure 1 of the second paper, and the result."""
    figure = Figure(figsize=(14, 4), layout="compressed")
    clean, heat, grid, result = figure.subplots(1, 4)
    titles = "Detected", "EigenCAM", "Grid search: the victim's score", f"Refined for {attempt.steps} steps"
    for axes, title in zip((clean, heat, grid, result), titles, strict=True):
        scene = attempt.scene if axes is result else victim.scene
        bare = axes in (heat, grid)
        axes.imshow(scene.pixels if bare else Verdict("clean", detections=scene.detections, image=scene.pixels).plot())
        axes.set(title=title)
        axes.set_axis_off()
    heat.imshow(search.heat, cmap="jet", alpha=0.45)
    for axes, box in ((heat, victim.box), (grid, search.best)):
        axes.add_patch(_outline(box))
    figure.colorbar(
        grid.scatter(*geometry.centres(search.places).T, c=search.confidences, edgecolors="white"), shrink=0.6
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return np.asarray(Image.open(buffer).convert("RGB"))


def _outline(box: Tensor) -> Rectangle:
    x1, y1, x2, y2 = box.tolist()
    return Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor="white", linewidth=2)
