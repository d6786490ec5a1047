"""Training a reusable patch on photo files and testing it on others, for `attack train`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from patchcanary.attacks.aware import Target
from patchcanary.attacks.patch_files import require_free, starting_patch, write_patch
from patchcanary.attacks.per_photo.refining import passes
from patchcanary.attacks.reusable.generator import make_generator
from patchcanary.attacks.reusable.presets import Preset, natural_reference
from patchcanary.attacks.reusable.training import Attack
from patchcanary.attacks.wearing.garment import clothes_of
from patchcanary.attacks.wearing.photos import Tally, assess, trials
from patchcanary.attacks.wearing.placement import CENTRED
from patchcanary.attacks.wearing.rendering import RENDERINGS
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.progress import Progress, no_progress
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import Budget
from patchcanary.gradients.workspace import Workspace, digest
from patchcanary.guard.fingerprint import identity
from patchcanary.media.sources import Photo, digest_of, load_photos, spread
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.trials import noise_card
from patchcanary.protocol.victims import Victim, look_at, victims_in
from patchcanary.repair.regions import Mask

_MAX_PHOTOS, _MAX_TESTED, _VICTIMS_IN_A_PHOTO = 500, 30, 3
_DEFENCE_DRAWS = 4
_GENERATOR_SHARE = 0.3  # With no generator given, this share of the budget trains one.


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
        preset.wrong_class_id(detector, self.class_ids)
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

        files = [path.read_bytes() for path in preset.files]
        attack, adaptive = self._attack(scenes), None
        evaded: dict[str, object] = {"evades": []}
        if target:
            adaptive = target.choose(victims)
            attack = replace(attack, objective=target.objective(adaptive), full_scale_from=0)
            evaded = target.recorded(adaptive)
        job = digest_of(photos), identity(detector), self.class_ids, preset, files, clothes, self.budget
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

    def _attack(self, scenes: Sequence[Scene]) -> Attack:
        preset, start = self.preset, None
        if preset.method == "upc" and not preset.picture:
            start = natural_reference(scenes, self.class_ids, preset.wrong_class_id(self.detector, self.class_ids))
        elif self.target:
            start = starting_patch()
        return preset.against(self.detector, self.class_ids, start)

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
