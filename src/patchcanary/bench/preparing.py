"""What a benchmark trains and keeps between runs. A cache key covers every input of a result, including the code."""

import hashlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.reusable.sources import make_generator
from patchcanary.attacks.reusable.training import Preset, natural_reference
from patchcanary.baselines.redetection import Trainable, Training
from patchcanary.bench.plan import STARTER, BenchPlan
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import Progress
from patchcanary.detectors.base import Detector
from patchcanary.fitting.fit import fit
from patchcanary.fitting.settings import QUICK, FitSettings
from patchcanary.gradients.loop import Budget, Workspace, digest
from patchcanary.guard.fingerprint import identity
from patchcanary.guard.guard import Guard
from patchcanary.media.images import write_image
from patchcanary.media.sources import find_sources, load_photos
from patchcanary.protocol.trials import Victim, look_at, victims_of

PACKAGE = Path(__file__).parents[1]

DETECTING = "ops", "core", "detectors", "protocol/trials.py"
"""The code that tells whether a victim is hidden in given pixels."""
ATTACKING = (*DETECTING, "media", "gradients", "attacks", "assets/patches")
"""The code that makes a patch or a clip. The guard is no part of it, so that a new guard does not remake them."""
EVERYTHING = (".",)

_GENERATOR_SHARE = 0.4

log = logging.getLogger(__name__)


@cache
def code_key(*parts: str) -> str:
    """A hash of these files and folders of the package, and of the versions of the libraries that it can use."""
    libraries = {}
    for name in sorted({re.split(r"[^\w.-]", requirement)[0] for requirement in requires("patchcanary") or ()}):
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    return digest((libraries, files_key((PACKAGE / part).resolve(strict=True) for part in parts)))


def files_key(paths: Iterable[Path]) -> str:
    """A hash of the content of these files, and of all in these folders."""
    files = (file for path in paths for file in (path, *sorted(path.rglob("*"))))
    return digest([_file_hash(file) for file in files if file.is_file() and "__pycache__" not in file.parts])


def _file_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


class JsonCache:
    """Values that are kept in one file. `reused` has the kind and name of each that came from an earlier run."""

    def __init__(self, path: Path) -> None:
        self._path, self._stored = path, json.loads(path.read_bytes()) if path.exists() else {}
        self._new: dict[str, Any] = {}
        self.reused: set[tuple[str, str]] = set()

    def get(self, kind: str, key: object, work: Callable[[], Any]) -> Any:
        """The JSON value that is kept under this kind and key, or else what `work` gives."""
        if (name := digest((kind, key))) in self._stored:
            self.reused.add((kind, name))
            return self._stored[name]
        if name not in self._new:
            self._new[name] = work()
        return self._new[name]

    def save(self) -> None:
        """Write the file, if anything is new."""
        if self._new:
            write_atomically(self._path, json.dumps(self._stored | self._new).encode())


class Hashes(NamedTuple):
    """Hashes of the detector and the training photos, and a random id of this run. All workers share them."""

    detector: str
    training: str
    run: str


@dataclass(frozen=True)
class Preparation:
    """Trains what the plan needs, and keeps it in `out` under a name that changes with anything that it depends on."""

    plan: BenchPlan
    detector: Detector
    out: Path
    progress: Progress
    hashes: Hashes

    @classmethod
    def of(cls, plan: BenchPlan, detector: Detector, name: str | None, out: Path, progress: Progress) -> "Preparation":
        """The preparation for the detector that was loaded by this `name`."""
        training = files_key(source.path for source in find_sources(plan.train))
        files = files_key([Path(name)] if name else [])
        model = digest((identity(detector), files, detector.runtime, detector.half, detector.device))
        return cls(plan, detector, out, progress, Hashes(model, training, secrets.token_hex()))

    def guard_file(self) -> Path | None:
        """The guard file that was named, or else one fitted on the training photos. None stands for the starter."""
        if self.plan.guard or not self.plan.train:
            return None if self.plan.guard in (None, STARTER) else Path(str(self.plan.guard))
        compares_classes = any("class=" in name for name in self.plan.defences)
        return self.fitted_guard(self.plan.protect, **({"canaries": 3} if compares_classes else {}))

    def chosen_guard(self) -> Guard:
        """The guard of `guard_file`, with the plan's classes, filler and seed."""
        plan = self.plan
        return Guard.load(self.detector, self.guard_file(), protect=plan.protect, filler=plan.filler, seed=plan.seed)

    def fitted_guard(self, protect: Sequence[str], **changes: Any) -> Path:
        """A guard file for these classes, with these changes to `fit`'s settings."""
        quick = QUICK if self.plan.quick else {}
        names = [self.detector.class_names[class_id] for class_id in self.detector.protected_ids(protect)]
        settings = FitSettings.model_validate({"protect": names, "seed": self.plan.seed, **quick, **changes})
        train = partial(fit, self.plan.train, self.detector, settings=settings, progress=self.progress)
        return self._trained("fitted", ".guard", (settings, code_key(*EVERYTHING)), train)

    def patch(self, method: str, class_ids: Sequence[int]) -> Path:
        """A patch that is trained from noise, so that no fit has seen it."""

        def train(path: Path) -> None:
            budget, seed = Budget(60 * self.plan.minutes), self.plan.seed
            generator = path.with_suffix(".safetensors") if method == "naturalistic" else None
            if generator and not generator.exists():
                make_generator(self.plan.train, generator, budget.share(_GENERATOR_SHARE), seed, self.progress)
            preset = Preset.model_validate({"method": method, "generator": generator, "seed": seed})
            start = natural_reference(self._scenes, class_ids, None) if method == "upc" else None
            attack, victims = preset.against(self.detector, class_ids, start), self._victims(class_ids)
            workspace = Workspace(path, path.name, seed, self.progress)
            write_image(
                path, preset.train(attack, victims, lambda stage, part: workspace.run(stage, budget.share(part)))
            )
            workspace.clear()

        return self._trained(method, ".png", (class_ids, self.plan.minutes), train)

    def weights(self, defence: Trainable, name: str, settings: object, class_ids: Sequence[int]) -> Path:
        """The file of trained weights for the defence of this name, which is `MODULE:FACTORY` for a user's own."""

        def train(path: Path) -> None:
            workspace = Workspace(path, path.name, self.plan.seed, self.progress)
            patches = [*shipped_patches().values()]
            run = replace(workspace.run("Training", Budget(60 * self.plan.minutes)), stage=f"Training {name}")
            weights = defence.train_weights(Training(self._scenes, self._victims(class_ids), patches, run))
            # Safetensors takes only tensors that share no memory.
            copies = {key: torch.as_tensor(values).detach().clone().contiguous() for key, values in weights.items()}
            write_atomically(path, safetensors.torch.save(copies))
            workspace.clear()
            log.info("Wrote %s", path)

        # A user's training may load anything, so only the workers of this very run reuse it.
        code = self.hashes.run if ":" in name else code_key("baselines", "bench/defences/frame_training.py")
        job = settings, class_ids, self.plan.minutes, code
        return self._trained(re.sub(r"[^\w.-]", "-", name), ".safetensors", job, train)

    def _victims(self, class_ids: Sequence[int]) -> list[Victim]:
        if not (victims := victims_of(self._scenes, class_ids, per_scene=3)):
            raise PatchcanaryError("no training photo has a clear, large object of a protected class: add some")
        return victims

    @cached_property
    def _scenes(self) -> list[Scene]:
        photos = load_photos(self.plan.train, self.detector.resize, 150 if self.plan.quick else 500)
        return look_at(photos, self.detector, self.progress)

    def _trained(self, name: str, suffix: str, job: object, train: Callable[[Path], object]) -> Path:
        if not self.plan.train:
            raise PatchcanaryError(f"{name} has to be trained: give photos for that with --train")
        inputs = self.hashes.detector, self.detector.size, self.detector.confidence, self.hashes.training
        key = digest((inputs, code_key(*ATTACKING, "bench/preparing.py"), self.plan.quick, self.plan.seed, job))
        if (path := self.out / f"{name}-{key}{suffix}").exists():
            log.info("Reusing %s", path)
        else:
            train(path)
        return path
