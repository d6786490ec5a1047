"""From a selftest's figures to a decision: ready, ready with limits, or not shown, and what to do next."""

from collections.abc import Iterator, Sequence

from patchcanary.core.wording import counted
from patchcanary.selftest.results import Results

_SHOWN_SHARE, _READY_SHARE = 0.5, 0.9
"""Protection is shown if the guard catches the first share of the attacks that work, and limited under the second."""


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
        yield (
            "This machine cannot keep up with one such camera.",
            "Use a smaller detector, --runtime openvino or a GPU.",
        )
    if not results.setup["calibrated"]:
        yield "The guard was not calibrated for this detector and these settings.", fit
    if worked and "hidden" not in real:
        yield "The attacks worked only on drawn walkers, who are easier to catch than real people.", new_clip
    if worked and results.attacks["too_few"]:
        yield (
            f"Only {counted(worked, 'attack')} worked, so the share that is caught is rough.",
            "Test again with more --minutes.",
        )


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
