"""From the attacked clips that were played to their tables and pictures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import get_args

from patchcanary.attacks.footage.clips import Condition
from patchcanary.bench.camera.clips import Attempt
from patchcanary.bench.report.page import CAUGHT, MISSED, PICTURES, Picture
from patchcanary.bench.results import Row, rate_columns
from patchcanary.bench.statistics import paired_test, rate_by_photo
from patchcanary.media.clips import decode_h264
from patchcanary.media.photos import spread
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.playback import ClipResult

Played = tuple[str, Attempt, ClipResult | None]
"""A clip's file, how it was made, and what the defence did if it counts."""


def walker_rows(played: Sequence[Played]) -> Iterator[Row]:
    """One for each kind of walker in each condition, and one that pools its conditions."""
    for (walker, condition), group in _groups(played).items():
        results = [(attempt.scene, result) for _, attempt, result in group if result]
        rates = {
            "attack_success": rate_by_photo((it.scene, it.outcome == "hidden") for _, it, _ in group),
            "occluded": rate_by_photo((it.scene, it.outcome == "occluded") for _, it, _ in group),
            "caught": rate_by_photo((scene, it.caught) for scene, it in results),
            "one_incident": rate_by_photo((scene, len(it.on_walker) == 1) for scene, it in results),
            "reported": rate_by_photo((scene, result.caught or result.noticed) for scene, result in results),
            "given_back": rate_by_photo((scene, frame) for scene, result in results for frame in result.given_back),
        }
        delays = [it.delay for _, it in results if it.delay is not None]
        causes = Counter(it.on_walker[0].cause for _, it in results if it.caught)
        yield (
            {"walker": walker, "condition": condition}
            | rate_columns(rates)
            | {
                "median_delay": median(delays) if delays else None,
                "longest_delay": max(delays, default=None),
                "incidents_elsewhere": sum(len(it.elsewhere) for _, it in results),
                "causes": ", ".join(f"{cause} {count}" for cause, count in causes.most_common()),
            }
        )


def comparison_rows(played: Mapping[str, Sequence[Played]]) -> Iterator[Row]:
    """The first defence against each other one. All have played the same clips, in the same order."""
    first, *others = played
    for other in others:
        theirs = _groups(played[other])
        for (walker, condition), group in _groups(played[first]).items():
            pairs = zip(group, theirs[walker, condition], strict=True)
            outcomes = [(it.scene, one.caught, two.caught) for (_, it, one), (_, _, two) in pairs if one and two]
            if test := paired_test(outcomes):
                names = {"attack": walker, "placement": condition, "measure": "caught"}
                yield names | {"defence": first, "against": other} | asdict(test)


def walker_pictures(played: Sequence[Played], defence: str) -> Iterator[Picture]:
    """An even sample of the walkers who were caught, as their incident starts, and of the others, half-way through."""
    counted = [(Path(file), it, it.truth, result) for file, it, result in played if it.truth and result]
    for kind in (CAUGHT, MISSED):
        own = [it for it in counted if it[-1].caught == (kind == CAUGHT)]
        for file, attempt, truth, result in spread(own, PICTURES[kind]):
            hidden = [number for number, is_hidden in enumerate(truth.hidden) if is_hidden]
            frame = result.on_walker[0].frame if result.caught else hidden[len(hidden) // 2]
            yield Picture.of(
                decode_h264(file.read_bytes())[frame],
                geometry.stack(filter(None, [truth.boxes[frame]])),
                geometry.stack(it.box for it in result.on_walker[:1]),
                f"{kind} {defence}",
                f"{file.name}: {attempt.patch}, {attempt.condition}",
            )


def _groups(played: Sequence[Played]) -> dict[tuple[str, str], list[Played]]:
    """By walker and condition. Cut-outs are easier to catch, so they are never pooled with real people."""
    groups: dict[tuple[str, str], list[Played]] = {}
    for walker in sorted({attempt.walker for _, attempt, _ in played}):
        own = [clip for clip in played if clip[1].walker == walker]
        by_condition = {name: [clip for clip in own if clip[1].condition == name] for name in get_args(Condition)}
        present = {(walker, name): group for name, group in by_condition.items() if group}
        groups |= present | ({(walker, "all"): own} if len(present) > 1 else {})
    return groups
