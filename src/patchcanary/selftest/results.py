"""What a selftest found, its verdict and what to do next. docs/formats.md explains the keys of `selftest.json`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel
from scipy.stats import binomtest

from patchcanary.core.wording import counted
from patchcanary.protocol.trials import Outcome

HEIGHT_STEPS = 1.0, 0.5, 0.35, 0.25, 0.17, 0.12, 0.0
"""The limits of the ranges of sizes, as shares of the picture's height."""
ENOUGH_ATTACKS, ENOUGH_OF_A_SIZE, ENOUGH_SECONDS = 10, 5, 3600
"""A figure that rests on fewer attacks or seconds than these is marked `too_few`."""
_PROTECTED_SHARE = 2 / 3

_SHOWN_SHARE, _READY_SHARE = 0.5, 0.9
"""The shares of the working attacks that the guard must catch for protection to be shown, and to be `ready`."""


class Attempt(BaseModel):
    """The attack on one wearer. It worked if the `outcome` is `hidden`, and only then is the guard shown it."""

    wearer: Literal["real", "drawn"]
    height: float
    """The wearer's height, as a share of the picture's."""
    outcome: Outcome = "seen"
    patch: str | None = None
    caught: bool | None = None
    delay: float | None = None


class Results(BaseModel):
    """A whole selftest. Release 0.2.0 wrote no `verdict`, `findings` or `next_steps`."""

    format: int = 1
    verdict: Literal["ready", "ready with limits", "not shown"] | None = None
    findings: list[str] = []
    next_steps: list[str] = []
    setup: dict[str, Any]
    attacks: dict[str, Any]
    sizes: list[dict[str, Any]]
    smallest_protected: dict[str, Any] | None
    clean: dict[str, Any]
    speed: dict[str, Any]
    training: Literal["not needed", "done", "not possible"]
    notes: list[str]
    attempts: list[Attempt]


def tallies(attempts: Sequence[Attempt], picture_height: int) -> dict[str, Any]:
    """The keys `attacks`, `sizes` and `smallest_protected`.

    Going down from the largest size, protection ends before the first at which under two attacks in three are caught.

    >>> caught = {0.6: True, 0.4: True, 0.3: False, 0.2: True}
    >>> tried = [Attempt(wearer="drawn", height=height, outcome="hidden", caught=caught[height]) for height in caught]
    >>> tallies(tried, 1080)["smallest_protected"]
    {'height': 0.4, 'pixels': 432, 'too_few': True}
    """
    sizes, smallest, is_protected = [], None, True
    for most, least in pairwise(HEIGHT_STEPS):
        if own := [attempt for attempt in attempts if least < attempt.height <= most]:
            sizes.append(size := _counts(own, ENOUGH_OF_A_SIZE) | {"least": least, "most": most})
            is_protected &= size["caught"] >= _PROTECTED_SHARE * size["worked"]
            if is_protected and size["worked"]:
                height = min(attempt.height for attempt in own if attempt.caught)
                smallest = {"height": height, "pixels": round(height * picture_height), "too_few": size["too_few"]}
    attacks = _counts(attempts, ENOUGH_ATTACKS)
    low, high = binomtest(attacks["caught"], attacks["worked"]).proportion_ci() if attacks["worked"] else (None, None)
    delays = [attempt.delay for attempt in attempts if attempt.delay is not None]
    attacks |= {"low": low, "high": high, "median_delay": median(delays) if delays else None}
    return {"attacks": attacks, "sizes": sizes, "smallest_protected": smallest}


def _counts(attempts: Sequence[Attempt], enough: int) -> dict[str, Any]:
    outcomes, caught = [attempt.outcome for attempt in attempts], sum(bool(attempt.caught) for attempt in attempts)
    counts = {"tried": len(attempts), "occluded": outcomes.count("occluded"), "worked": outcomes.count("hidden")}
    return counts | {"caught": caught, "too_few": counts["worked"] < enough}


def decide(results: Results, visibility_warnings: Sequence[str]) -> None:
    """Set the `verdict`, the `findings` behind it and the `next_steps`, with the weightiest first."""
    attacks, limits = results.attacks, list(_limits(results, visibility_warnings))
    is_shown = attacks["worked"] and attacks["caught"] >= _SHOWN_SHARE * attacks["worked"]
    results.verdict = "not shown" if not is_shown else "ready with limits" if limits else "ready"
    results.findings, steps = [finding for finding, _ in limits], [step for _, step in limits]
    if grey_card := _grey_card_finding(results):
        results.findings.append(grey_card)
    if is_shown and results.clean["too_few"]:
        steps.append(
            "Run `patchcanary watch` on a day's footage, to count false incidents before anyone is woken by one."
        )
    results.next_steps = list(dict.fromkeys(steps))


def _limits(results: Results, visibility_warnings: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each finding that stands between the guard and `ready`, with the step that would remove it."""
    tried, worked, caught = (results.attacks[key] for key in ("tried", "worked", "caught"))
    wearer = " or ".join(counted(1, label, article=True) for label in results.setup["protect"])
    real = [attempt.outcome for attempt in results.attempts if attempt.wearer == "real"]
    new_clip = f"Test again on a clip in which {wearer} stays in clear view for three seconds or more."
    see_better = "Move the camera closer or lower, or try a larger --size or a stronger detector."
    fit = "Fit a guard on footage of this camera with `patchcanary fit`, and test again with --guard."
    if not real:
        yield from ((warning, f"If {wearer} was in view: {see_better.lower()}") for warning in visibility_warnings)
    if not tried:
        yield f"The detector never followed {wearer} for 2.5 seconds, so there was nothing to attack.", new_clip
    elif not worked:
        finding = f"No attack worked, of {tried} tried, so the guard had nothing to catch."
        yield finding, "Test again with more --minutes, which train a stronger attack."
    elif caught < _READY_SHARE * worked:
        yield f"The guard missed {worked - caught} of the {counted(worked, 'attack')} that worked.", fit
    on_real = [
        attempt.caught for attempt in results.attempts if attempt.wearer == "real" and attempt.outcome == "hidden"
    ]
    # Drawn walkers are easier to catch, and must not outweigh misses on the clip's own wearers.
    if len(on_real) < worked and (real_caught := on_real.count(True)) < _READY_SHARE * len(on_real):
        yield f"On wearers from your clip, it caught {real_caught} of {len(on_real)}. The others were drawn.", fit
    if real and 2 * (occluded := real.count("occluded")) >= len(real):
        yield f"A plain grey card was enough to hide {occluded} of the {len(real)} wearers from your clip.", see_better
    if incidents := len(results.clean["false_incidents"]):
        step = "See the false incidents in the report, and give `watch` an `ignore` zone or `clean` footage for them."
        yield f"The clip as it is raised {counted(incidents, 'false incident')}.", step
    if results.speed["cameras"] < 1:
        step = "Use a smaller detector, --runtime openvino or a GPU."
        yield "This machine cannot keep up with one such camera.", step
    if not results.setup["calibrated"]:
        yield "The guard was not calibrated for this detector and these settings.", fit
    if worked and "hidden" not in real:
        yield "The attacks worked only on drawn walkers, who are easier to catch than real people.", new_clip
    if worked and results.attacks["too_few"]:
        finding = f"Only {counted(worked, 'attack')} worked, so the share that is caught is rough."
        yield finding, "Test again with more --minutes."


def _grey_card_finding(results: Results) -> str:
    """The sizes at which a grey card hides half of the wearers. There the attacker needs no patch."""
    sizes = [size for size in results.sizes if 2 * size["occluded"] >= size["tried"]]
    height = results.setup["height"]
    ranges = ", ".join(f"{size['least'] * height:.0f} to {size['most'] * height:.0f}" for size in sizes)
    occluded, tried = (sum(size[key] for size in sizes) for key in ("occluded", "tried"))
    return ranges and (
        f"A plain grey card already defeats your detector at heights of {ranges} pixels ({occluded} of {tried}). "
        "That takes no patch, so the guard does not count it as an attack."
    )
