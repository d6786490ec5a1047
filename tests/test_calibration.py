import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from patchcanary import Detections, PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.evaluation.measures import f1, rate_by_photo, roc
from patchcanary.evaluation.precision import average_precision
from patchcanary.guard.calibration import Calibration, photos_needed, upper_bound
from patchcanary.guard.evidence import CHECKS, Evidence, Examination, Inquiry, first_steps, further_steps, parse_checks
from patchcanary.guard.rule import Rule, scale_for
from patchcanary.guard.suspects import CandidateRule, Suspect, draw

SCALE = scale_for(CHECKS)
BOX = torch.tensor([0.0, 0, 50, 100])


def test_the_threshold_keeps_its_rate_nine_times_in_ten():
    rng, true_rates = np.random.default_rng(0), []
    for _ in range(300):
        clean = sorted(rng.random(200), reverse=True)
        true_rates.append(1 - Calibration(photos=200, views=1, clean={"canary": clean}).threshold(["canary"], 0.05))
    assert np.mean(np.array(true_rates) <= 0.05) >= 0.9
    assert np.mean(true_rates) > 0.02


def test_too_few_photos_put_the_threshold_above_them_all():
    assert photos_needed(0.02) == 114
    assert upper_bound(0, 114) < 0.02 < upper_bound(0, 113)
    assert Calibration(photos=10, views=1, clean={"canary": [3.0, 1.0]}).threshold(["canary"]) > 3


@pytest.mark.parametrize("rate", [0, -1, 2, float("nan")])
def test_a_rate_must_be_a_small_share(rate):
    with pytest.raises(PatchcanaryError, match=r"0\.02"):
        Calibration().threshold(["canary"], rate)


def test_checks_are_parsed_in_any_order_and_case():
    assert parse_checks(" Woodpecker, canary,") == ("canary", "woodpecker")
    for wrong in ("", "canary,parrot"):
        with pytest.raises(PatchcanaryError, match="choose from"):
            parse_checks(wrong)


def test_intervals_go_by_photo():
    outcomes = [(photo, photo % 2) for photo in range(40)]
    once, repeated = rate_by_photo(outcomes), rate_by_photo(outcomes * 7)
    assert (repeated.value, repeated.total) == (0.5, 280)
    assert (repeated.low, repeated.high) == (once.low, once.high)
    assert rate_by_photo((photo, 0) for photo in range(100)).high == pytest.approx(0.0362, abs=1e-4)
    assert f1(0.715, 0.141) == pytest.approx(0.77, abs=0.005)


def test_the_roc_has_every_corner_and_no_alarm_at_a_score_of_zero():
    assert roc([0, 0, 0.4, 0.8], [0, 0.3, 0.5, 0.9]) == [(0, 0.25), (0.25, 0.5), (0.5, 0.75)]


def test_average_precision_is_cocos():
    person, crowd = ("person", [0, 0, 100, 100], False), ("person", [200, 0, 400, 100], True)
    nearly, in_the_crowd = ("person", 0.8, [0, 0, 100, 72]), ("person", 0.9, [210, 0, 260, 100])
    assert average_precision([([person, crowd], [nearly, in_the_crowd])]) == pytest.approx((1, 0.5))
    assert average_precision([([person], [nearly]), ([person], [])])[0] == pytest.approx(51 / 101)
    assert (average_precision([([person], [])]), average_precision([([], [nearly])])) == ((0, 0), None)


def scene_with(weak, seen=()):
    def detections(rows):
        rows = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
        return Detections.of(rows[:, :4], rows[:, 4], rows[:, 5].long(), ("person", "dog"))

    return Scene(np.zeros((480, 640, 3), np.uint8), detections(seen), detections([*weak, *seen]), (480, 640))


@pytest.mark.parametrize(("as_in_paper", "expected"), [(True, [100, 100, 220, 400]), (False, [105, 100, 205, 400])])
def test_candidates_are_weak_boxes_that_nothing_explains(as_in_paper, expected):
    victim = [[100, 100, 200, 400, 0.15, 0], [120, 100, 220, 400, 0.05, 0]]
    part, speck, faint, dog = (
        [410, 110, 490, 200, 0.2, 0],
        [0, 0, 15, 60, 0.2, 0],
        [0, 300, 90, 400, 0.005, 0],
        [250, 0, 350, 99, 0.2, 1],
    )
    scene = scene_with([*victim, part, speck, faint, dog], seen=[[400, 100, 500, 400, 0.9, 0]])
    [suspect] = CandidateRule(threshold=0.01, as_in_paper=as_in_paper).find(scene, [0])
    assert suspect.box.tolist() == pytest.approx(expected)


def test_a_box_under_a_wrong_class_is_still_a_candidate():
    scene = scene_with([[100, 100, 200, 400, 0.1, 0]], seen=[[100, 100, 200, 400, 0.8, 1]])
    assert len(CandidateRule().find(scene, [0])) == 1
    assert not CandidateRule(as_in_paper=True).find(scene, [0])


def test_decoys_cannot_always_push_a_suspect_out():
    rng, suspects = np.random.default_rng(0), [Suspect.at(BOX, weight) for weight in [1] + [3] * 8]
    draws = [draw(suspects, 4, rng) for _ in range(200)]
    assert {len(drawn) for drawn in draws} == {4}
    assert 10 < sum(any(it is suspects[0] for it in drawn) for drawn in draws) < 100


def inquiry(heat=0.0, canary=-5.0, woodpecker=0.0, repair=0.0, from_mask=False):
    values = {"canary": canary, "woodpecker": woodpecker, "repair": repair}

    def evidence_of(check):
        back = Detections.of(BOX[None], torch.tensor([values[check]]), torch.zeros(1).long(), ["person"])
        return Evidence(check, values[check], BOX, back if check != "canary" and values[check] else Detections.none())

    evidence = {step: evidence_of(step[0]) for step in first_steps(CHECKS) + further_steps(CHECKS)}
    return Inquiry(replace(Suspect.at(BOX, 1), from_mask=from_mask), heat, 1.0, evidence, heat)


def weighed(*inquiries, checks=CHECKS):
    return [it for _, it in Rule(checks, scale_for(checks)).weigh(Examination(None, inquiries, 0))]


def test_a_sure_mask_alone_is_not_weighed():
    assert weighed(inquiry(heat=1.0)) == []


def test_a_silenced_check_cancels_no_other():
    assert SCALE(inquiry(canary=-30, repair=0.6).cues) == SCALE(inquiry(canary=-3, repair=0.6).cues)


def test_only_a_suspect_in_doubt_gets_the_further_steps():
    assert weighed(inquiry(woodpecker=0.9)) == []
    assert weighed(inquiry(woodpecker=0.9), checks=("canary", "woodpecker"))[0].positive == ("woodpecker",)
    assert [len(it.evidence) for it in weighed(inquiry(0.9, woodpecker=0.9), inquiry(repair=0.6))] == [6, 6]


def test_steps_that_were_not_due_settle_nothing():
    rule, undoubted = Rule(CHECKS, SCALE, -6), inquiry(woodpecker=0.9, canary=8)
    assert SCALE(undoubted.cues) > rule.threshold
    assert (rule.is_settled(undoubted), weighed(undoubted)) == (False, [])


def test_only_a_rate_stricter_than_the_guards_own_needs_photos_behind_it():
    few = Calibration(false_alarms=0.02, photos=11, views=2)
    for rate in (0.02, 0.05):
        few.require_support(rate)
    for calibration, rate, photos in ((few, 0.01, 500), (Calibration(), 0.05, 98)):
        with pytest.raises(PatchcanaryError, match=f"on {photos} or more"):
            calibration.require_support(rate)


def test_masks_count_only_with_repair():
    found = inquiry(0.9, canary=3, from_mask=True), inquiry(0.9, canary=3)
    assert [len(weighed(*found, checks=checks)) for checks in (("canary",), CHECKS)] == [1, 2]


def test_more_evidence_never_lowers_the_odds():
    rng = np.random.default_rng(0)
    for _ in range(100):
        values = {"canary": rng.uniform(-9, 8), "woodpecker": rng.random(), "repair": rng.random()}
        whole, some = inquiry(rng.random(), **values), rng.random(6) < 0.5
        part = replace(whole, evidence=dict(itertools.compress(whole.evidence.items(), some)))
        assert SCALE(part.cues) <= SCALE(whole.cues)
