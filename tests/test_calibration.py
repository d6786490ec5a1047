import numpy as np
import pytest
import torch

from patchcanary import Detections, PatchcanaryError
from patchcanary.core.scenes import Scene
from patchcanary.evaluation.measures import best_recall, f1, rate_by_photo
from patchcanary.fitting.calibrating import fit_scale
from patchcanary.guard.calibration import DEFAULT_SCALES, Calibration, Scale, photos_needed, upper_bound
from patchcanary.guard.evidence import Evidence, parse_checks
from patchcanary.guard.suspects import CandidateRule, Suspect, draw_indices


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


def test_a_useless_check_is_turned_down():
    rng, prior = np.random.default_rng(0), Scale(weights=(1.0,), bias=-1.0)
    clean = rng.normal(-3, 2, (300, 1)).tolist()
    useful, useless = (fit_scale(clean, rng.normal(mean, 2, (60, 1)).tolist(), prior) for mean in (4, -3))
    assert useless([3]) < 0 < useful([3])
    assert fit_scale([], [], prior) == prior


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


def test_best_recall_spends_the_false_alarms_where_they_pay():
    clean = np.array([[9, 0], [0, 9], [1, 1], [1, 1.0]])
    attacked = np.array([[5, 0], [5, 0], [0, 5], [0, 0.0]])
    assert [best_recall(clean, attacked, rate) for rate in (0, 0.25, 0.5)] == [0, 0.5, 0.75]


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
    rng = np.random.default_rng(0)
    draws = [draw_indices([1] + [3] * 8, 4, rng) for _ in range(200)]
    assert {len(draw) for draw in draws} == {4}
    assert 10 < sum(0 in draw for draw in draws) < 100


def test_a_woodpecker_is_weighed_with_the_canary_on_its_suspect():
    here, there, box = Suspect(torch.zeros(4), 1), Suspect(torch.zeros(4), 1), torch.zeros(4)
    canary, both = Evidence("canary", (1.0,), box, here), ("canary", "woodpecker")

    def odds(suspect, checks=both):
        return [
            value for value, _ in Calibration().weigh([canary, Evidence("woodpecker", (0.5,), box, suspect)], checks)
        ]

    assert (odds(there), odds(here), odds(here, ["canary"])) == ([0.5, -3], [-1.5, -1.5], [-3])


def test_probes_on_masks_count_only_with_repair():
    evidence = [Evidence("canary", (5.0,), torch.zeros(4), Suspect(torch.zeros(4), 1, from_mask=True))]
    assert [len(Calibration().weigh(evidence, checks)) for checks in (["canary"], ["canary", "repair"])] == [0, 1]


def test_a_living_canary_raises_no_alarm_however_quiet_the_clean_photos_were():
    eager = Calibration(
        scales=DEFAULT_SCALES | {"canary": Scale(weights=(1,), bias=9)}, photos=200, views=1, clean={"canary": [-9]}
    )
    [(odds, _)] = eager.weigh([Evidence("canary", (-2.0,), torch.zeros(4))], ["canary"])
    assert odds <= eager.threshold(["canary"])


def test_noisy_canaries_do_not_mute_a_clear_repair():
    checks, repair = ("canary", "repair"), Evidence("repair", (0.5, 0.8), torch.zeros(4))
    noisy = Calibration(photos=120, views=2, clean={"canary,repair": [5.0, 4.0]})
    assert noisy.weigh([repair], checks)[0][0] > noisy.threshold(checks) > 5
