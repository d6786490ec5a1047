"""What a benchmark trains for itself: guards, patches and rivals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from patchcanary.attacks.presets import Preset
from patchcanary.attacks.shipped import shipped_patches
from patchcanary.baselines.detectorguard import Predictor, train_predictor
from patchcanary.baselines.udf import train_frame
from patchcanary.bench.plan import BenchPlan
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.fitting.fit import fit
from patchcanary.fitting.generator import make_generator
from patchcanary.fitting.settings import QUICK, FitSettings
from patchcanary.fitting.textures import natural_reference
from patchcanary.guard.fingerprint import identity
from patchcanary.media.images import write_image
from patchcanary.media.photos import load_photos, look_at
from patchcanary.media.sources import find_sources
from patchcanary.repair.segmenter import SHIPPED_SEGMENTER
from patchcanary.training.loop import Budget
from patchcanary.training.tensors import to_pixels
from patchcanary.training.victims import Victim, victims_of
from patchcanary.training.workspace import Workspace, digest


def require_disjoint(train: Sequence[str], test: Sequence[str]) -> None:
    training = {source.path.resolve() for source in find_sources(train)}
    for source in find_sources(test):
        if source.error or source.path.resolve() in training:
            raise PatchcanaryError(
                f"{source.path}: {source.error or 'it is in both --train and --test: keep them apart'}"
            )


@dataclass(frozen=True)
class Preparation:
    """What it makes is kept in `out`, under a name that changes with anything that would change it."""

    plan: BenchPlan
    detector: Detector
    out: Path
    progress: Progress
    inputs: str | None
    """A hash of what everything is trained from. It is worked out once, so that every worker finds the same files."""

    @classmethod
    def of(cls, plan: BenchPlan, detector: Detector, out: Path, progress: Progress) -> "Preparation":
        if not plan.train:
            return cls(plan, detector, out, progress, None)
        files = [(str(it.path.resolve()), it.error or it.path.stat().st_mtime_ns) for it in find_sources(plan.train)]
        return cls(
            plan, detector, out, progress, digest((files, identity(detector), shipped_patches(), plan.quick, plan.seed))
        )

    def chosen_guard(self) -> Path | None:
        """The one that was named, or else one fitted on the training photos. None stands for the starter."""
        if self.plan.guard:
            return None if self.plan.guard == "starter" else Path(self.plan.guard)
        by_class = any("class=" in name for name in self.plan.defences)
        return self.guard(self.plan.protect, **({"canaries": 3} if by_class else {})) if self.plan.train else None

    def guard(self, protect: Sequence[str], **changes: Any) -> Path:
        quick = QUICK if self.plan.quick else {}
        names = [self.detector.class_names[class_id] for class_id in self.detector.protected_ids(protect)]
        settings = FitSettings.model_validate({"protect": names, "seed": self.plan.seed, **quick, **changes})
        if not (path := self._path("fitted", ".guard", (settings, SHIPPED_SEGMENTER.read_bytes()))).exists():
            fit(self.plan.train, self.detector, path, settings, self.progress)
        return path

    def patch(self, method: str, class_ids: Sequence[int]) -> Path:
        """From noise, so that no fit has seen it."""
        path = self._path(method, ".png", (class_ids, self.plan.minutes))
        if path.exists():
            return path
        budget = Budget(60 * self.plan.minutes)
        generator = path.with_suffix(".safetensors") if method == "naturalistic" else None
        if generator and not generator.exists():
            make_generator(self.plan.train, generator, budget.share(0.4), self.plan.seed, self.progress)
        preset = Preset.model_validate({"method": method, "generator": generator, "seed": self.plan.seed})
        start = natural_reference(self._scenes, class_ids, None) if method == "upc" else None
        workspace, attack = (
            Workspace(path, path.name, self.plan.seed, self.progress),
            preset.against(self.detector, class_ids, start),
        )
        patch = preset.train(
            attack, self._victims(class_ids), lambda stage, share: workspace.run(stage, budget.share(share))
        )
        write_image(path, to_pixels(patch))
        workspace.clear()
        return path

    def frame(self, class_ids: Sequence[int]) -> Tensor:
        def train(workspace: Workspace) -> dict[str, Tensor]:
            run = workspace.run("Training the frame", Budget(60 * self.plan.minutes))
            patches = list(shipped_patches().values())
            return {"frame": train_frame(self.detector, class_ids, self._victims(class_ids), patches, run)}

        return self._tensors("udf", (class_ids, self.plan.minutes), train)["frame"]

    def predictor(self, class_ids: Sequence[int]) -> Predictor:
        def train(workspace: Workspace) -> dict[str, Tensor]:
            self._victims(class_ids)
            run, scenes = workspace.run("Training the predictor", Budget(steps=3000)), self._scenes
            return train_predictor(scenes[::2], scenes[1::2] or scenes, class_ids, run).state_dict()

        predictor = Predictor(pretrained=False)
        predictor.load_state_dict(self._tensors("detectorguard", class_ids, train))
        return predictor

    def _tensors(self, name: str, job: object, train: Callable[[Workspace], dict[str, Tensor]]) -> dict[str, Tensor]:
        if not (path := self._path(name, ".safetensors", job)).exists():
            workspace = Workspace(path, path.name, self.plan.seed, self.progress)
            write_atomically(
                path, safetensors.torch.save({key: it.contiguous() for key, it in train(workspace).items()})
            )
            workspace.clear()
        return safetensors.torch.load_file(path)

    def _victims(self, class_ids: Sequence[int]) -> list[Victim]:
        if not (victims := victims_of(self._scenes, class_ids, per_scene=3)):
            raise PatchcanaryError("no training photo has a clear, large object of a protected class: add some")
        return victims

    @cached_property
    def _scenes(self) -> list[Scene]:
        photos = load_photos(self.plan.train, self.detector.resize, 150 if self.plan.quick else 500)
        return look_at(photos, self.detector, self.progress)

    def _path(self, name: str, suffix: str, job: object) -> Path:
        if not self.plan.train:
            raise PatchcanaryError(f"{name} has to be trained: give photos for that with --train")
        return self.out / f"{name}-{digest((self.inputs, job))}{suffix}"
