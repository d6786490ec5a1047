"""Fitting a patch to each of many photo files, for `attack image`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from patchcanary.attacks.adaptive.losses import deploy
from patchcanary.attacks.aware import Target
from patchcanary.attacks.patch_files import starting_patch, write_patch
from patchcanary.attacks.per_photo.refining import Attempt, Passes, attack_photo, passes, places_on
from patchcanary.attacks.per_photo.saliency import Search, draw_stages, search_place
from patchcanary.attacks.reusable.presets import Preset
from patchcanary.attacks.wearing.photos import assess
from patchcanary.attacks.wearing.placement import Places
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget, Run
from patchcanary.gradients.workspace import Workspace
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import FileFrame, Photo, digest_of, load_photos
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.trials import HIDDEN_IOU, Outcome, noise_card
from patchcanary.protocol.victims import Victim, victims_in

_GROWTH, _MOST_GROWTHS = 1.1, 7

log = logging.getLogger(__name__)


class Result(BaseModel):
    """The line that `attack image --json` prints for one photo. docs/formats.md explains each field."""

    source: str
    output: str
    outcome: Outcome
    hidden_by_noise: bool
    misclassified: bool | None
    steps: int
    area: float
    confidence_before: float
    confidence_after: float
    draws: int
    passed: int
    unseen: int
    adaptive: str | None
    queries: int


@dataclass(frozen=True)
class PhotoAttack:
    """Fits a patch to each photo's largest victim in at most `steps`, and with a `target`, against that defence too."""

    detector: Detector
    class_ids: Sequence[int]
    preset: Preset
    steps: int = 100
    salient: bool = False
    """Whether the patch's place is found by EigenCAM and a grid search."""
    target: Target | None = None
    draws: int = 10
    grow_under: float | None = None
    """If set, the patch grows by a tenth until the victim scores under this (section 4.9 of "Fight Fire with Fire")."""

    def deployed(self, deployment: str, grow: bool) -> "PhotoAttack":
        """The same attack on one of the guard's weaker deployments, and with `grow`, by a patch that grows."""
        if deployment == "random" and not grow:
            return self
        if self.target is None or not isinstance(self.target.defence, Guard):
            raise PatchcanaryError("--grow and --deployment are about a guard: name it with --against")
        defence = deploy(self.target.defence, deployment)
        target = replace(self.target, defence=defence, key=(self.target.key, deployment))
        weak_score = defence.settings.suspects.weak_score if isinstance(defence, Guard) else defence.threshold
        return replace(self, target=target, grow_under=weak_score if grow else None)

    def run(self, names: Sequence[str | Path], out: Path, progress: Progress = no_progress) -> Iterator[Result]:
        """Write each attacked photo to the folder `out`. After a kill, a call with the same settings resumes."""
        self.preset.against(self.detector, self.class_ids, starting_patch())  # This refuses wrong settings early.
        photos, folder = load_photos(names, self.detector.resize), OutputFolder(out)
        evaded = self.target and (self.target.key, self.target.adaptive, self.target.evade)
        settings = vars(self) | {"detector": identity(self.detector), "target": evaded}
        files = [path.read_bytes() for path in self.preset.files]
        workspace = Workspace(out / "attack", (digest_of(photos), settings, files), self.preset.seed, progress)
        skipped = 0
        for index, photo in enumerate(photos):
            if not (saved := workspace.folder / f"{index}.json").exists():
                if not (victims := victims_in(self.detector.look(photo.pixels), self.class_ids)):
                    skipped += 1
                    continue
                stage = f"Photo {index + 1} of {len(photos)}"
                run = Run(stage, Budget(steps=self.steps), self.preset.seed + index, progress=progress)
                write_atomically(saved, self._attack(photo, victims[0], folder, run).model_dump_json().encode())
            yield Result.model_validate_json(saved.read_bytes())
        workspace.clear()
        if skipped == len(photos):
            raise PatchcanaryError("no photo shows a clear, large object to attack: give other photos, or --target")
        if skipped:
            log.info("Skipped %d of %d photos, which show no clear, large object to attack", skipped, len(photos))

    @property
    def _wrong_class(self) -> int | None:
        return self.preset.wrong_class_id(self.detector, self.class_ids)

    def _attack(self, photo: Photo, victim: Victim, folder: OutputFolder, run: Run) -> Result:
        target, steps = self.target, 0
        adaptive = target.choose([victim]) if target else None
        asked_before = target.queries if target else 0
        for growth in range(1 if self.grow_under is None else _MOST_GROWTHS + 1):
            area = self.preset.area * _GROWTH ** (2 * growth)
            attempt, places, search = self._attempt(victim, area, run, adaptive)
            steps += attempt.steps
            if attempt.succeeded:
                break
        queries = target.queries - asked_before if target else 0
        trial = attempt.trial
        noise = replace(trial, patch=noise_card(trial.patch))
        outcome, hidden_by_noise, misclassified = assess(victim, trial, noise, self._wrong_class)
        stages = {".stages.png": draw_stages(victim, search, trial.scene, attempt.steps)} if search else {}
        output = folder.save(FileFrame(photo.source, photo.index), {".png": trial.pixels} | stages)[0]
        evaded = target.recorded(adaptive) if target and adaptive else {"evades": []}
        write_patch(output, trial.pixels, self._settings(places) | evaded | {"seed": run.seed, "steps": steps})
        fresh = np.random.default_rng([run.seed, 2])
        passed = passes(target, victim, trial.scene, self.draws, fresh) if target else Passes(0, 0)
        return Result(
            source=photo.name.encode(errors="replace").decode(),
            output=str(output),
            outcome=outcome,
            hidden_by_noise=hidden_by_noise,
            misclassified=misclassified,
            steps=steps,
            area=round(area, 3),
            confidence_before=round(victim.confidence_in(victim.scene.weak, HIDDEN_IOU), 4),
            confidence_after=round(victim.confidence_in(trial.scene.weak, HIDDEN_IOU), 4),
            draws=self.draws if target else 0,
            passed=passed.no_alarm,
            unseen=passed.no_box,
            adaptive=adaptive,
            queries=queries,
        )

    def _attempt(
        self, victim: Victim, area: float, run: Run, adaptive: str | None
    ) -> tuple[Attempt, Places, Search | None]:
        attack = self.preset.against(self.detector, self.class_ids, starting_patch())
        if self.target and adaptive:
            attack = replace(attack, objective=self.target.objective(adaptive))
        places, search = places_on(victim, area, self.preset.pieces), None
        if self.salient:
            search = search_place(self.detector, victim, attack.patch(), geometry.sizes(places.boxes[0]))
            places = Places([search.best, *places.boxes[1:]])
        rehearsed, under = self.target if self.grow_under is None else None, self.grow_under
        attempt = attack_photo(
            attack, self.detector, victim, places, run, defence=rehearsed, under=under, wrong_class=self._wrong_class
        )
        return attempt, places, search

    def _settings(self, places: Places) -> dict[str, object]:
        return self.preset.recorded() | {
            "method": "saliency" if self.salient else self.preset.method,
            "detector": Path(self.detector.name).name,
            "places": [box.tolist() for box in places.boxes],
        }
