"""Playing attacked clips and clean footage to each defence, with a cache for each video, and the tables of it."""

import copy
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from patchcanary.attacks.footage.clips import Condition
from patchcanary.attacks.footage.walks import TrackedWearer, find_wearers
from patchcanary.bench.camera.clips import Attempt, ClipIndex, ClipMaker, clip_picture, conditions_of, described
from patchcanary.bench.defences.factories import failures_located
from patchcanary.bench.defences.registry import NamedDefence, named_defences
from patchcanary.bench.plan import read_cutouts, read_patches, video_files
from patchcanary.bench.preparing import ATTACKING, DETECTING, EVERYTHING, JsonCache, Preparation, code_key, files_key
from patchcanary.bench.report.tables import Row
from patchcanary.bench.results import Measurement
from patchcanary.bench.statistics import most_per_hour, paired_test, rate_columns
from patchcanary.core.detections import Detections, Scene
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import write_atomically
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector
from patchcanary.gradients.loop import digest
from patchcanary.guard.guard import Guard
from patchcanary.media.sources import timed_frames
from patchcanary.media.video import decode_h264
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.playback import FPS, ClipResult, Truth, play, play_attacked

Attempts = Mapping[Path, Attempt]
"""The attempts, by the path of their clip. That file exists only if the attack succeeded."""

_MOST_PASSES = 3600
"""The most passes of the detector that are cached for one video: ten minutes' worth, to limit memory and disk."""

log = logging.getLogger(__name__)


def measure_camera(prepare: Preparation) -> Measurement:
    """The tables `walkers`, `comparisons` and `incidents`. With no patch, the test videos are clean footage."""
    plan, guard = prepare.plan, prepare.chosen_guard()
    prepare = replace(prepare, detector=guard.detector)  # The guard file may set its size and confidence.
    defences, folders = named_defences(plan.defences or ["guard"], guard, prepare), _clip_folders(prepare, guard)
    attempts = read_attempts(folders, guard.detector)
    counted = {file: attempt.truth for file, attempt in attempts.items() if attempt.truth}
    results: dict[str, dict[Path, ClipResult]] = {named.label: {} for named in defences}
    incidents, records, pictures = [], list[Row](), []
    for named in defences:
        with failures_located(named.name):
            for number, (file, truth) in enumerate(counted.items()):
                prepare.progress(f"Playing clips to {named.label}", number / len(counted))
                played = VideoCache(file, prepare).played(named, truth, partial(_play_clip, file, truth))
                result = results[named.label][file] = ClipResult.model_validate(played)
                records.append({"defence": named.label, "clip": str(file), "patch": attempts[file].patch} | played)
                if named is defences[0]:
                    caption = f"{file.name}: {attempts[file].patch}"
                    pictures.append(clip_picture(decode_h264(file.read_bytes()), truth, result, caption))
            for footage in plan.clean if plan.patches else [*plan.test, *plan.clean]:
                row, false_incidents = _clean_row(named, footage, prepare)
                incidents.append({"defence": named.label} | row)
                records += [{"defence": named.label} | incident for incident in false_incidents]
    groups = _groups(attempts)
    walkers = [
        {"defence": label, "walker": walker, "condition": condition} | _walker_row(group, played)
        for label, played in results.items()
        for (walker, condition), group in groups.items()
    ]
    tables = {"walkers": walkers, "comparisons": list(_comparisons(groups, results)), "incidents": incidents}
    return Measurement(tables, records, pictures, {"name": guard.detector.name, "clips": [*map(str, folders)]})


def read_attempts(folders: Iterable[Path], detector: Detector) -> Attempts:
    """The attempts in these folders of clips. Raises if they were made for another detector."""
    attempts: dict[Path, Attempt] = {}
    for folder in folders:
        if (index := ClipIndex.read(folder)).detector != described(detector):
            raise PatchcanaryError(f"the clips in {folder} hide from {index.detector}: make others for this one")
        attempts |= {folder / f"{name}.mp4": attempt for name, attempt in index.attempts.items()}
    return attempts


def _clip_folders(prepare: Preparation, guard: Guard) -> list[Path]:
    """The folders that were given, and one of clips from the `test` videos, which are made if need be."""
    plan, folders = prepare.plan, [*map(Path, prepare.plan.clips)]
    if not (plan.test and plan.patches):
        return folders

    @cache
    def wearers_in(video: Path, most: int) -> list[TrackedWearer]:
        return VideoCache(video, prepare).wearers(guard.protected, most)

    videos, (patches, _), cutouts = video_files(plan.test), read_patches(plan.patches), read_cutouts(plan.cutouts)
    recipe = [*guard.protected], patches, cutouts, conditions_of(plan), plan.max_clips, plan.seed
    detector_key = prepare.hashes.detector, described(guard.detector)
    key = code_key(*ATTACKING, "bench/camera/clips.py"), detector_key, files_key(videos), recipe
    folder = prepare.out / "clips" / digest(key)
    log.info("Reusing the clips in %s" if folder.exists() else "Making clips in %s", folder)
    ClipMaker(folder, guard.detector, wearers_in, *recipe).make(videos, prepare.progress)
    return [*folders, folder]


def _play_clip(file: Path, truth: Truth, defence: Defence, detector: Detector) -> Row:
    return play_attacked(defence, detector, decode_h264(file.read_bytes()), truth).model_dump()


def _play_clean(video: Path, defence: Defence, detector: Detector) -> Row:
    """A defence's results on one clean video, which it sees as a new camera."""
    result: Row = {"seconds": 0.0, "incidents": [], "notices": 0, "unchecked_frames": 0, "highest_evidence": None}
    for response in play(defence, detector, timed_frames(video, FPS)):
        result["seconds"], result["highest_evidence"] = response.time + 1 / FPS, response.highest_evidence
        result["incidents"] += [incident.model_dump() for incident in response.incidents]
        result["notices"] += len(response.notices)
        result["unchecked_frames"] += response.verdict.status == "unchecked"
    return result


def _clean_row(named: NamedDefence, footage: str, prepare: Preparation) -> tuple[Row, list[Row]]:
    """The row of `incidents` for one video or folder of them, and a record of each incident."""
    videos, results = video_files([footage]), {}
    for number, video in enumerate(videos):
        prepare.progress(f"Playing clean footage to {named.label}", number / len(videos))
        results[video] = VideoCache(video, prepare).played(named, "clean", partial(_play_clean, video))
    records = [{"clean": str(video)} | start for video, result in results.items() for start in result["incidents"]]
    seconds, notices, unchecked, evidence = (
        [result[key] for result in results.values() if result[key] is not None]
        for key in ("seconds", "notices", "unchecked_frames", "highest_evidence")
    )
    return {
        "footage": footage,
        "videos": len(videos),
        "minutes": sum(seconds) / 60,
        "false_incidents": len(records),
        "most_per_hour": most_per_hour(len(records), sum(seconds)),
        "highest_evidence": max(evidence, default=None),
        "notices": sum(notices),
        "unchecked_frames": sum(unchecked),
    }, records


def _groups(attempts: Attempts) -> dict[tuple[str, str], Attempts]:
    """The attempts by walker and condition. Cut-outs are easier to catch, so they are never pooled with real people."""
    groups: dict[tuple[str, str], Attempts] = {}
    for walker in sorted({attempt.walker for attempt in attempts.values()}):
        own = {file: attempt for file, attempt in attempts.items() if attempt.walker == walker}
        conditions = sorted({attempt.condition for attempt in own.values()}, key=get_args(Condition).index)
        for condition in [*conditions, "all"] if len(conditions) > 1 else conditions:
            groups[walker, condition] = {file: own[file] for file in own if condition in ("all", own[file].condition)}
    return groups


def _walker_row(attempts: Attempts, played: Mapping[Path, ClipResult]) -> Row:
    results = [(attempt.scene, played[file]) for file, attempt in attempts.items() if file in played]
    delays = [result.delay for _, result in results if result.delay is not None]
    causes = Counter(result.on_walker[0].cause for _, result in results if result.caught)
    return rate_columns(
        attack_success=((attempt.scene, attempt.outcome == "hidden") for attempt in attempts.values()),
        occluded=((attempt.scene, attempt.outcome == "occluded") for attempt in attempts.values()),
        caught=((scene, result.caught) for scene, result in results),
        one_incident=((scene, len(result.on_walker) == 1) for scene, result in results),
        reported=((scene, result.caught or result.noticed) for scene, result in results),
        given_back=((scene, frame) for scene, result in results for frame in result.given_back),
    ) | {
        "median_delay": median(delays) if delays else None,
        "longest_delay": max(delays, default=None),
        "incidents_elsewhere": sum(len(result.elsewhere) for _, result in results),
        "causes": ", ".join(f"{cause} {count}" for cause, count in causes.most_common()),
    }


def _comparisons(
    groups: Mapping[tuple[str, str], Attempts], results: dict[str, dict[Path, ClipResult]]
) -> Iterator[Row]:
    """The first defence against each other one, on the same clips."""
    (first, ours), *others = results.items()
    for other, theirs in others:
        for (walker, condition), group in groups.items():
            pairs = [(group[file].scene, ours[file].caught, theirs[file].caught) for file in group if file in ours]
            if test := paired_test(pairs):
                names = {"attack": walker, "placement": condition, "measure": "caught"}
                yield names | {"defence": first, "against": other} | test


class VideoCache:
    """The files of one video in the run's cache. They are named by the video's content and the detector."""

    def __init__(self, video: Path, prepare: Preparation) -> None:
        self._video, self._detector, self._seed = video, prepare.detector, prepare.plan.seed
        detector_key = digest((prepare.hashes.detector, self._detector.size, self._detector.confidence))
        self._folder = prepare.out / "cache" / detector_key / files_key([video])

    def wearers(self, class_ids: Sequence[int], most: int) -> list[TrackedWearer]:
        """Up to `most` people in the video who can be dressed in an attack."""
        path = self._folder / f"wearers-{digest((code_key(*ATTACKING), [*class_ids], most))}.npz"
        if not path.exists():
            found = islice(find_wearers(self._video, self._detector, class_ids), most)
            rows = [((wearer.frames.start, wearer.class_id), wearer.boxes, wearer.silhouettes) for wearer in found]
            _write(path, {f"{number}-{part}": row[part] for number, row in enumerate(rows) for part in range(3)})
        arrays = iter(_read(path).values())
        return [
            TrackedWearer(range(start, start + len(boxes)), boxes, int(class_id), self._video, silhouettes)
            for (start, class_id), boxes, silhouettes in zip(arrays, arrays, arrays, strict=True)
        ]

    def played(self, named: NamedDefence, key: object, play: Callable[[Defence, Detector], Any]) -> Any:
        """The JSON value that `play` gives, or that it gave in an earlier run with this defence and `key`.

        `play` gets the defence and the bare detector, which looks at each frame only once for all defences.
        """

        def work() -> Any:
            passes = _BarePasses(self._detector, self._folder / f"passes-{code_key(*DETECTING)}.npz")
            defence, bare = named.defence, passes.detector
            value = play(_SharingGuard(defence, bare) if isinstance(defence, Guard) else defence, bare)
            passes.save()
            return value

        if named.key is None:
            return work()
        results = JsonCache(self._folder / "results.json")
        value = results.get("played", (code_key(*EVERYTHING), named.key, self._seed, key), work)
        results.save()
        return value


class _BarePasses:
    """A cache of passes in the file at `path`. Its `detector` runs the model only on frames that the cache lacks."""

    def __init__(self, detector: Detector, path: Path) -> None:
        self._original, self._path, self._arrays = detector, path, _read(path) if path.exists() else {}
        self._stored, self.detector = len(self._arrays), copy.copy(detector)
        vars(self.detector)["look_at_all"] = lambda frames: [*map(self._look, frames)]

    def save(self) -> None:
        if len(self._arrays) > self._stored:
            _write(self._path, self._arrays)

    def _look(self, frame: Pixels) -> Scene:
        pixels = self._original.resize(frame)
        names = [f"{digest(pixels)}-{part}" for part in ("detections", "weak")]
        if names[0] in self._arrays:
            tables, classes = (self._arrays[name] for name in names), self._original.class_names
            found, weak = (Detections.of(rows[:, :4], rows[:, 4], rows[:, 5], classes) for rows in tables)
            return Scene(pixels, found, weak, frame)
        scene = self._original.look(frame)
        if len(self._arrays) < len(names) * _MOST_PASSES:
            for name, part in zip(names, (scene.detections, scene.weak), strict=True):
                self._arrays[name] = np.column_stack([part.boxes, part.scores, part.class_ids]).astype(np.float32)
        return scene


class _SharingGuard(Guard):
    """A guard whose first pass over a frame is `bare`'s. Its examiner keeps the real detector for every other pass."""

    def __init__(self, guard: Guard, bare: Detector) -> None:
        vars(self).update(vars(guard))
        self._bare = bare

    @property
    def detector(self) -> Detector:
        return self._bare


def _read(path: Path) -> dict[str, NDArray[Any]]:
    with np.load(path) as arrays:
        return dict(arrays)


def _write(path: Path, arrays: dict[str, Any]) -> None:
    np.savez(content := io.BytesIO(), **arrays)
    write_atomically(path, content.getvalue())
