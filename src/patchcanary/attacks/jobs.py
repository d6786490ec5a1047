"""The resumable jobs on photo files: training a reusable patch (`attack train`), or one for each (`attack image`)."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from patchcanary.attacks.applier import Tally, assess, trials
from patchcanary.attacks.aware import Target, deploy
from patchcanary.attacks.patch_files import require_free, starting_patch, write_patch
from patchcanary.attacks.per_photo import Attempt, Search, attack_photo, draw_stages, passes, places_on, search_place
from patchcanary.attacks.reusable.sources import make_generator
from patchcanary.attacks.reusable.training import Preset, natural_reference
from patchcanary.attacks.wearing import CENTRED, RENDERINGS, Places, clothes_of
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget, Run, Workspace, digest
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import FileFrame, Photo, digest_of, load_photos, spread
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import HIDDEN_IOU, Outcome, Victim, look_at, noise_card, victims_in
from patchcanary.repair.regions import Mask

_MAX_PHOTOS, _MAX_TESTED, _VICTIMS_IN_A_PHOTO = 500, 30, 3
_DEFENCE_DRAWS = 4
_GENERATOR_SHARE = 0.3  # With no generator given, this share of the budget trains one.

_GROWTH, _MOST_GROWTHS = 1.1, 7

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttackReport:
    """How often the new patch works, by rendering."""

    tallies: dict[str, Tally]
    on_unseen_photos: bool
    """False when there were too few photos to keep any from the training."""
    adaptive: str | None
    """The attack that was made on the defence."""


@dataclass(eq=False)
class _Example:
    """The victims of one photo or video frame, and its clothes mask."""

    is_from_video: bool
    victims: list[Victim]
    clothes: Mask | None


@dataclass(frozen=True)
class PatchTrainer:
    """Trains the attack `preset` on objects of these classes, and with a `target`, against that defence too."""

    detector: Detector
    class_ids: Sequence[int]
    preset: Preset
    budget: Budget
    target: Target | None = None
    clothes: Path | None = None
    """A folder of masks, for a garment."""

    def run(self, data: Sequence[str | Path], out: Path, progress: Progress = no_progress) -> AttackReport:
        """Write the patch to `out`, with its settings inside. After a kill, the same call resumes."""
        preset, detector, target = self.preset, self.detector, self.target
        wrong_class = preset.wrong_class_id(detector, self.class_ids)
        require_free(out)
        if preset.method == "naturalistic" and preset.generator is None:
            return self._with_own_generator(data, out, progress).run(data, out, progress)
        # Wrong settings are refused before the photos are read.
        preset.against(detector, self.class_ids, starting_patch())
        photos = load_photos(data, detector.resize, _MAX_PHOTOS)
        scenes = look_at(photos, detector, progress)
        training, aside = self._split(photos, scenes)
        victims = [victim for example in training for victim in example.victims]
        clothes = [example.clothes for example in training for _ in example.victims]

        start = starting_patch() if target else None
        if preset.method == "upc" and not preset.picture:
            start = natural_reference(scenes, self.class_ids, wrong_class)
        attack, adaptive = preset.against(detector, self.class_ids, start), None
        evaded: dict[str, object] = {"evades": []}
        if target:
            adaptive = target.choose(victims)
            attack = replace(attack, objective=target.objective(adaptive), full_scale_from=0)
            evaded = target.recorded(adaptive)
        job = digest_of(photos), identity(detector), self.class_ids, preset, preset.read_files(), clothes, self.budget
        workspace = Workspace(out, (job, evaded, target and target.key), preset.seed, progress)
        patch = preset.train(
            attack, victims, lambda stage, share: workspace.run(stage, self.budget.share(share)), clothes
        )
        settings = {"detector": Path(detector.name).name, "targets": self._labels, **preset.recorded()}
        write_patch(out, patch, settings | evaded)
        tallies = self._test(patch, aside or training, progress)
        workspace.clear()
        return AttackReport(tallies, bool(aside), adaptive)

    @property
    def _labels(self) -> list[str]:
        return [self.detector.class_names[class_id] for class_id in self.class_ids]

    def _split(self, photos: Sequence[Photo], scenes: Sequence[Scene]) -> tuple[list[_Example], list[_Example]]:
        """The training and the test examples. Every fifth photo is for testing, and the last fifth of video frames."""
        most = 1 if self.clothes else _VICTIMS_IN_A_PHOTO
        usable = [
            _Example(photo.source.is_video, victims[:most], clothes_of(photo.source.path, self.clothes))
            for photo, scene in zip(photos, scenes, strict=True)
            if (victims := victims_in(scene, self.class_ids))
        ]
        if not usable:
            raise PatchcanaryError(f"no photo shows a clear, large {' or '.join(self._labels)}: add some that do")
        stills = [example for example in usable if not example.is_from_video]
        frames = [example for example in usable if example.is_from_video]
        aside = [*spread(stills[4::5], _MAX_TESTED), *frames[len(frames) - len(frames) // 5 :]]
        return [example for example in usable if example not in aside], spread(aside, _MAX_TESTED)

    def _test(self, patch: Pixels, examples: Sequence[_Example], progress: Progress) -> dict[str, Tally]:
        """Test the patch in the benchmark's two renderings, and in the one that it was trained for."""
        tallies: dict[str, Tally] = {name: Tally() for name in ("sharp", "print-like", self.preset.rendering)}
        wrong_class = self.preset.wrong_class_id(self.detector, self.class_ids)
        for index, example in enumerate(examples):
            victim, placement = example.victims[0], self.preset.wearing(CENTRED, example.clothes)
            for name, tally in tallies.items():
                rendering = self.preset.posed(RENDERINGS[name])
                tried = trials(self.detector, [victim], index, rendering=rendering, placement=placement)
                trial = tried.of(patch)
                tally.count(*assess(victim, trial, tried.of(noise_card(patch)), wrong_class))
                if self.target and trial.outcome(victim) == "hidden":
                    fresh = np.random.default_rng([self.preset.seed, index])
                    passed = passes(self.target, victim, trial.scene, _DEFENCE_DRAWS, fresh)
                    tally.passed += passed.no_alarm / _DEFENCE_DRAWS
                    tally.unseen += passed.no_box / _DEFENCE_DRAWS
            progress("Trying the patch", (index + 1) / len(examples))
        return tallies

    def _with_own_generator(self, data: Sequence[str | Path], out: Path, progress: Progress) -> "PatchTrainer":
        """Train a generator and keep it beside the patch. Returns a trainer that has it, and the remaining budget."""
        job = digest(([str(name) for name in data], self.budget, self.preset.seed))
        if not (path := out.with_suffix(f".generator-{job[:8]}.safetensors")).exists():
            make_generator(data, path, self.budget.share(_GENERATOR_SHARE), self.preset.seed, progress)
        preset = self.preset.model_copy(update={"generator": path})
        return replace(self, preset=preset, budget=self.budget.share(1 - _GENERATOR_SHARE))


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
        job = digest_of(photos), settings, self.preset.read_files()
        workspace = Workspace(out / "attack", job, self.preset.seed, progress)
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
        settings = self.preset.recorded() | {
            "method": "saliency" if self.salient else self.preset.method,
            "detector": Path(self.detector.name).name,
            "places": [box.tolist() for box in places.boxes],
        }
        write_patch(output, trial.pixels, settings | evaded | {"seed": run.seed, "steps": steps})
        fresh = np.random.default_rng([run.seed, 2])
        passed, unseen = passes(target, victim, trial.scene, self.draws, fresh) if target else (0, 0)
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
            passed=passed,
            unseen=unseen,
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
