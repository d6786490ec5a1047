"""Finding each frame's suspects and running the experiments on them, in batches that frames share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from numpy.random import Generator

from patchcanary.core.detections import Detections
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.guard import experiments
from patchcanary.guard.checks import CANARY, CHECKS, REPAIR, WOODPECKER
from patchcanary.guard.evidence import Evidence
from patchcanary.guard.experiments import LOOK, Experiment, Outcome
from patchcanary.guard.looks import ANY_CHANGE, FLATTENING, look_window
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.stopwatch import Stopwatch
from patchcanary.guard.suspects import Frame, Suspect, find_suspects, low_resolution_window, protected_objects
from patchcanary.guard.wearers import crop_window, one_for_each_wearer, recentred, with_patch_from_crop
from patchcanary.ops.sampling import pick
from patchcanary.probes.bank import Bank
from patchcanary.repair.fillers import Filler, Inpainting
from patchcanary.repair.segmenter import Segmenter


@dataclass(frozen=True)
class Examiner:
    """The detector and all that is used on it. It gathers evidence, and leaves the weighing to a `Rule`."""

    detector: Detector
    protected: Sequence[int]
    segmenter: Segmenter
    bank: Bank | None = None
    settings: GuardSettings = field(default_factory=GuardSettings)
    filler: Filler = field(default_factory=Inpainting)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def available(self) -> tuple[str, ...]:
        """The checks that it has the probes for."""
        has = {CANARY: self.bank and self.bank.canaries, WOODPECKER: self.bank and self.bank.woodpeckers, REPAIR: True}
        return tuple(check for check in CHECKS if has[check])

    def frames(self, scenes: Sequence[Scene], rngs: Sequence[Generator], *, segment: bool) -> list[Frame]:
        """The scenes, ready to be examined; if `segment`, with the segmenter's map of each."""
        with self.stopwatch.stage("segmenter"):
            maps = self.segmenter.on_frames([it.pixels for it in scenes]) if segment else [None] * len(scenes)
        return [
            Frame(scene, self.protected, self.settings, rng, patch_map)
            for scene, rng, patch_map in zip(scenes, rngs, maps, strict=True)
        ]

    def find_suspects(
        self, frames: Sequence[Frame], given: Sequence[Sequence[Suspect]] = (), *, low_resolution: bool = True
    ) -> list[list[Suspect]]:
        """Each frame's suspects, with those `given` for it. Raises if one has more than the limit."""
        with self.stopwatch.stage("low resolution"):
            glimpsed = self._low_resolution_pass(frames) if low_resolution else [Detections.none()] * len(frames)
        with self.stopwatch.stage("suspects"):
            found = [find_suspects(*each) for each in zip(frames, glimpsed, given or [()] * len(frames), strict=True)]
        if (most := max(map(len, found), default=0)) > (limit := self.settings.suspects.limit):
            raise PatchcanaryError(f"the frame has {most} suspects, which is over the limit of {limit}")
        return found

    def look_again(
        self, frames: Sequence[Frame], suspects: Sequence[Sequence[Suspect]], checks: Collection[str]
    ) -> list[list[Evidence]]:
        """The first round, for every suspect. Those that turn out to be one object give one `Evidence`."""
        evidence = [
            [Evidence(frame, suspect, index) for index, suspect in enumerate(own)]
            for frame, own in zip(frames, suspects, strict=True)
        ]
        everyone = [it for own in evidence for it in own]
        for it, outcomes in zip(everyone, self._run(everyone, lambda it: self._first_round(it, checks)), strict=True):
            it.first = outcomes
        with self.stopwatch.stage("suspects"):
            evidence = [
                one_for_each_wearer(own, [sum(it.values(REPAIR, LOOK, WOODPECKER)) for it in own]) for own in evidence
            ]
            wearers = [it for own in evidence for it in own]
            for it in wearers:
                it.suspect = recentred(it)
        if REPAIR in checks and self.settings.suspects.masks:
            self._segment_crops(wearers)
        with self.stopwatch.stage("suspects"):
            for it in wearers:
                it.screened = it.features()
        return evidence

    def seek_causes(self, doubtful: Sequence[Evidence], checks: Collection[str]) -> None:
        """The second round: the checks and more looks, centred on what the first found. It adds to the evidence."""
        for it, outcomes in zip(doubtful, self._run(doubtful, lambda it: self._second_round(it, checks)), strict=True):
            it.further = outcomes

    def _segment_crops(self, evidence: Sequence[Evidence]) -> None:
        """The segmenter's belief in each one's patch. It sees a small patch far better in a crop than in the frame."""
        with self.stopwatch.stage("segmenter"):
            windows = [crop_window(it.suspect, it.frame) for it in evidence]
            crops = [it.frame.scene.cut(window) for it, window in zip(evidence, windows, strict=True)]
            for it, window, crop_map in zip(evidence, windows, self.segmenter.on_windows(crops), strict=True):
                it.suspect, it.crop_probability = with_patch_from_crop(it, window, crop_map)

    def _low_resolution_pass(self, frames: Sequence[Frame]) -> list[Detections]:
        settings = self.settings.suspects
        # With a fixed input it would cost a whole pass on every frame.
        if not settings.low_resolution or self.detector.fixed_shape:
            return [Detections.none()] * len(frames)
        windows = [low_resolution_window(it.scene.shape, settings, it.rng) for it in frames]
        answers = self.detector.on_windows([it.scene.cut(window) for it, window in zip(frames, windows, strict=True)])
        return [
            protected_objects(frame, window, answer, settings.low_resolution_score)
            for frame, window, answer in zip(frames, windows, answers, strict=True)
        ]

    def _first_round(self, evidence: Evidence, checks: Collection[str]) -> list[Experiment]:
        """The body flattened, the head alone, the patch filled, and one probe of each kind."""
        frame, suspect = evidence.frame, evidence.suspect
        window = look_window(suspect.box, frame.scene.shape, self.settings.looks, frame.rng)
        return [
            experiments.look(frame, suspect, "paint" if suspect.silhouette else pick(FLATTENING, frame.rng)),
            experiments.head(frame, suspect),
            experiments.repair(frame, suspect, window, Inpainting(), self.detector.confidence),
            *self._probes(evidence, checks, canaries=1),
        ]

    def _second_round(self, evidence: Evidence, checks: Collection[str]) -> list[Experiment]:
        frame, suspect, rng = evidence.frame, evidence.suspect, evidence.frame.rng
        changes = rng.permutation(ANY_CHANGE)[: self.settings.looks.further].tolist()
        chosen = [experiments.look(frame, suspect, change) for change in changes]
        if REPAIR in checks:
            window = look_window(
                suspect.box, frame.scene.shape, self.settings.looks, rng, self.settings.causes.repair_window
            )
            # A guessed patch is not worth a slow filler.
            filler = self.filler if suspect.has_mask else Inpainting()
            chosen.append(experiments.control(frame, suspect, window))
            chosen.append(experiments.repair(frame, suspect, window, filler, self.detector.confidence))
        return chosen + self._probes(evidence, checks, canaries=self.settings.causes.canaries)

    def _probes(self, evidence: Evidence, checks: Collection[str], canaries: int) -> list[Experiment]:
        frame, suspect, bank, chosen = evidence.frame, evidence.suspect, self.bank, []
        if bank and WOODPECKER in checks:
            picture = bank.draw_woodpecker(frame.rng)
            chosen.append(experiments.woodpecker(frame, suspect, picture, bank.woodpecker_framing))
        if bank and CANARY in checks:
            in_frame = {it.label for it in frame.scene.detections}
            for canary in bank.draw_canaries(canaries, frame.rng, avoid=in_frame):
                chosen.append(experiments.canary(frame, suspect, canary, bank.canary_framing))
        return chosen

    def _run(
        self, evidence: Sequence[Evidence], experiments_on: Callable[[Evidence], list[Experiment]]
    ) -> list[list[Outcome]]:
        """Each one's outcomes. All the windows go through the detector together."""
        with self.stopwatch.stage("windows"):
            planned = [experiments_on(it) for it in evidence]
        with self.stopwatch.stage("experiments"):
            outcomes = iter(experiments.run(self.detector, [it for own in planned for it in own]))
        return [[next(outcomes) for _ in own] for own in planned]
