"""The results in plain words, for the terminal and the page alike."""

from dataclasses import dataclass

from patchcanary.core.wording import clip_time, counted
from patchcanary.selftest.results import Results


@dataclass(frozen=True)
class Answer:
    """One figure. `caveat` says why it is rough, if it is."""

    question: str
    figure: str
    detail: str
    caveat: str = ""


def answers(results: Results) -> list[Answer]:
    """The four answers of a selftest."""
    return [_caught(results), _smallest(results), _false_incidents(results), _cameras(results)]


def _caught(results: Results) -> Answer:
    question, attacks = "Attacks caught", results.attacks
    if attacks.low is None or attacks.high is None:
        detail = (
            f"No attack hid anyone from your detector, of {attacks.tried} tried, so the guard had nothing to catch."
        )
        advice = (
            "This does not show that you are protected. Give more --minutes, or a clip with people near the camera."
        )
        return Answer(question, "Not shown", detail, advice)
    detail = f"A patch hid its wearer from your detector {counted(attacks.worked, 'time')}."
    if attacks.median_delay is not None:
        detail += f" An incident started in {attacks.caught} of them, typically after {attacks.median_delay:.1f} s."
    caveat = f"Too few cases: the true share could be anywhere from {attacks.low:.0%} to {attacks.high:.0%}."
    return Answer(question, f"{attacks.caught} of {attacks.worked}", detail, caveat if attacks.too_few else "")


def _smallest(results: Results) -> Answer:
    question, smallest = f"Smallest {results.setup.protect[0]} protected", results.smallest_protected
    if smallest is None:
        cause = "Even at the largest size, under two attacks in three were caught." if results.attacks.worked else ""
        return Answer(question, "Not shown", cause or "No attack worked at any size.")
    detail = f"In height, which is {smallest.height:.0%} of the picture's. "
    smaller = [it for it in results.sizes if it.most < smallest.height]
    if any(it.worked for it in smaller):
        detail += "At a smaller size, under two attacks in three were caught."
    else:
        detail += f"Below it, {'no attack worked' if smaller else 'none was tried'}, so protection there is unknown."
    caveat = "Too few cases at that size to be sure." if smallest.too_few else ""
    return Answer(question, f"{smallest.pixels} pixels", detail, caveat)


def _false_incidents(results: Results) -> Answer:
    clean = results.clean
    part = "whole" if clean.is_whole_clip else "first"
    detail = f"In the {part} {clip_time(clean.seconds, 0)} of your clip, as it is."
    bound = f"shows only that there are fewer than {clean.most_per_hour:,.0f} an hour."
    figure = str(len(clean.false_incidents))
    if clean.too_few:
        return Answer(
            "False incidents", figure, detail, f"Too short: it {bound} Run patchcanary watch on a day's footage."
        )
    return Answer("False incidents", figure, f"{detail} That {bound}")


def _cameras(results: Results) -> Answer:
    question, speed = "Cameras this machine can watch", results.speed
    detail = f"Like this one, at {speed.fps} checks a second each. A check took {speed.ms_per_check:.0f} ms."
    if speed.cameras < 1:
        advice = "Too slow: try a smaller detector, --runtime openvino or a GPU."
        return Answer(question, "Under 1", detail, advice)
    if speed.cameras_under_attack is not None and int(speed.cameras_under_attack) < int(speed.cameras):
        detail += f" With an attacker in view of each: {int(speed.cameras_under_attack) or 'under 1'}."
    return Answer(question, str(int(speed.cameras)), detail)
