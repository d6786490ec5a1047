"""The training stages of a fit: attacks on the detector, then the copy, the segmenter and the probes against those."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from patchcanary.attacks.aware import evading
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.reusable.training import Preset, train_patch
from patchcanary.core.detections import Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.fitting.data.dressing import Clothed, Cutout
from patchcanary.fitting.data.textures import Textures, training_patches
from patchcanary.fitting.hardening.pairs import Pairs
from patchcanary.fitting.hardening.training import Hardener
from patchcanary.fitting.probes import starts
from patchcanary.fitting.probes.training import train_canaries, train_woodpeckers
from patchcanary.fitting.probes.windows import ProbeWindows
from patchcanary.fitting.segmenter.batches import SegmenterBatches
from patchcanary.fitting.segmenter.training import TUNING, train_segmenter
from patchcanary.fitting.settings import FitSettings
from patchcanary.gradients.loop import Budget, Run, Workspace
from patchcanary.gradients.segmenter import SegmenterNetwork
from patchcanary.guard.file import GuardFile
from patchcanary.guard.fingerprint import unseen_canaries
from patchcanary.guard.guard import Guard
from patchcanary.guard.hardened import Hardening
from patchcanary.guard.matching import choose_guard
from patchcanary.media.images import read_picture
from patchcanary.ops.pixels import Pixels
from patchcanary.probes import Bank, Canary, spare_classes
from patchcanary.protocol.trials import Victim
from patchcanary.repair.segmenter import SegmenterWeights

_SHARES = {
    "attacks": 0.05,
    "aware attacks": 0.15,
    "copy": 0.42,
    "segmenter": 0.06,
    "canaries": 0.21,
    "woodpeckers": 0.11,
}
"""Each stage's share of the training time. The share of a stage that is left out goes to the others."""
_OWN_PATCHES, _TEST_PATCH = ("yolov8n-smooth", "yolov8n-fine"), "yolov8n-plain"
"""The shipped patches that are retrained against the detector: to learn from, and to measure the guard with."""
_AWARE_STARTS = {"advpatch": "yolov8n-aware", "garment": "yolov8n-aware-garment"}
_AWARE_HEIGHTS = 70, 220

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """A guard's learned parts, a patch that this fit did not show to them, and what the user should be told."""

    bank: Bank
    segmenter: SegmenterWeights
    hardening: Hardening | None
    test_patch: Pixels = field(default_factory=lambda: shipped_patches()[_TEST_PATCH])
    notes: Sequence[str] = ()


@dataclass
class Trainer:
    """Runs the stages. Each has its own checkpoint in the workspace, and draws from the workspace's seed."""

    detector: Detector
    protected: Sequence[int]
    scenes: Sequence[Scene]
    victims: Sequence[Victim]
    clothed: Sequence[Clothed]
    cutouts: Sequence[Cutout]
    settings: FitSettings
    workspace: Workspace
    _notes: list[str] = field(default_factory=list)
    _shares: dict[str, float] = field(default_factory=dict)

    def train(
        self,
        earlier: GuardFile | None,
        segmenter: SegmenterWeights,
        hardening: Hardening | None,
        canaries: Sequence[Canary],
    ) -> Trained:
        """Train every part. Probes start from the `earlier` guard's or from noise, beside the user's `canaries`."""
        # An attacker can have the starter, so a new guard learns from an attack on that.
        known = earlier or choose_guard(
            self.detector, None, [self.detector.class_names[class_id] for class_id in self.protected]
        )
        bank = self._first_bank(earlier, known, canaries, np.random.default_rng(self.workspace.seed))
        needed: dict[str, object] = {"aware attacks": known, "segmenter": self.settings.tune_segmenter}
        needed |= {"copy": self.settings.harden and self.detector.rows_are_cells}
        needed |= {"canaries": bank.canaries, "woodpeckers": bank.woodpeckers}
        self._shares = {stage: share for stage, share in _SHARES.items() if needed.get(stage, True)}

        *own, test_patch = self._attacks()
        if known:
            own += self._aware_attacks(known) * 2
        shipped = [patch for name, patch in training_patches().items() if name != _TEST_PATCH]
        textures = Textures([*own, *own, *shipped], self.scenes)
        if self.settings.tune_segmenter:
            segmenter = self._tuned(segmenter, textures)
        if "copy" in self._shares:
            hardening = self._hardened(hardening, textures)
        return Trained(self._trained_bank(bank, textures), segmenter, hardening, test_patch, self._notes)

    def _attacks(self) -> list[Pixels]:
        """Shipped patches, retrained against this detector and these classes."""
        names, patches = (*_OWN_PATCHES, _TEST_PATCH), []
        for number, name in enumerate(names, 1):
            start = shipped_patches()[name]
            attack = Preset(size=len(start)).against(self.detector, self.protected, start)
            run = self._run(f"Making attack {number} of {len(names)}", "attacks", 1 / len(names))
            patches.append(train_patch(attack, self.victims, run))
        return patches

    def _aware_attacks(self, known: GuardFile) -> list[Pixels]:
        """A patch and a garment that are trained against the whole of a guard which an attacker may have."""
        examiner, patches = known.examiner_for(self.detector), []
        guard = Guard(examiner, known.calibration_for(examiner))
        whose = "earlier" if self.settings.start else "starter"
        for method, start in _AWARE_STARTS.items():
            preset = Preset.model_validate({"method": method, "heights": _AWARE_HEIGHTS})
            attack = preset.against(self.detector, self.protected, shipped_patches()[start])
            attack = replace(attack, objective=evading(guard), full_scale_from=0)
            stage = f"Attacking the {whose} guard with a {'garment' if preset.is_garment else 'patch'}"
            patches.append(train_patch(attack, self.victims, self._run(stage, "aware attacks", 1 / len(_AWARE_STARTS))))
        return patches

    def _hardened(self, known: Hardening | None, textures: Textures) -> Hardening:
        """Train the hardened copy, starting from the `known` one if there is one."""
        spare = spare_classes(self.detector.class_names, self.protected, [])
        hardener = Hardener(self.detector, self.protected, known.dressed_class if known else next(iter(spare), None))
        pairs, run = Pairs(self.cutouts, self.scenes, textures), self._run("Hardening a copy of the detector", "copy")
        return hardener.train(pairs, run, known.change if known else None)

    def _tuned(self, weights: SegmenterWeights, textures: Textures) -> SegmenterWeights:
        network = SegmenterNetwork.from_weights(weights).to(self.detector.device)
        batches = SegmenterBatches(self.scenes, self.clothed, textures, size=weights.size, side=TUNING.window)
        train_segmenter(network, batches, self._run("Tuning the segmenter", "segmenter"), TUNING)
        return network.to_weights()

    def _first_bank(
        self, earlier: GuardFile | None, known: GuardFile | None, given: Sequence[Canary], rng: Generator
    ) -> Bank:
        """The probes that training starts from."""
        settings = self.settings
        bank = earlier.bank if earlier else starts.empty_bank(settings.probe_scale, rng)
        public = known.header.canaries if known else ()
        labels = starts.canary_classes(self.detector, self.protected, self.scenes, public, rng)
        if settings.canaries and not labels:
            self._note("The detector has no spare class for a canary, so this guard has woodpeckers and repair.")
        return starts.filled(bank, given, labels, settings.canaries, settings.woodpeckers, rng)

    def _trained_bank(self, bank: Bank, textures: Textures) -> Bank:
        detector, canaries, woodpeckers = self.detector, bank.canaries, bank.woodpeckers
        windows = ProbeWindows(self.scenes, self.protected, self.victims, self.clothed, textures)
        if canaries:
            run = self._run("Training canaries", "canaries")
            canaries = train_canaries(detector, canaries, windows, bank.canary_framing, run)
        if woodpeckers:
            run = self._run("Training woodpeckers", "woodpeckers")
            woodpeckers = train_woodpeckers(detector, woodpeckers, windows, bank.woodpecker_framing, run)
        if failed := unseen_canaries(detector, replace(bank, canaries=canaries)):
            self._note(f"Left out, as the detector never saw it: {', '.join(failed)} canary. Try more --minutes.")
        return replace(
            bank, canaries=[canary for canary in canaries if canary.label not in failed], woodpeckers=woodpeckers
        )

    def _run(self, title: str, stage: str, part: float = 1) -> Run:
        steps = self.settings.steps
        budget = Budget(steps=steps) if steps else Budget(seconds=60 * self.settings.minutes)
        return self.workspace.run(title, budget.share(part * self._shares[stage] / sum(self._shares.values())))

    def _note(self, text: str) -> None:
        self._notes.append(text)
        log.warning(text)


def given_canaries(detector: Detector, protected: Sequence[int], settings: FitSettings) -> list[Canary]:
    """The user's pictures, at their own size. Raises for a class that cannot be a canary's."""
    canaries = []
    for label, path in settings.canary_pictures:
        if (class_id := detector.class_id(label)) in protected:
            raise PatchcanaryError(f"{label!r} is protected, so it cannot be a canary: name another class")
        canaries.append(Canary(detector.class_names[class_id], read_picture(path)))
    return canaries
