import numpy as np
import pytest
from scipy.stats import beta

from patchcanary import PatchcanaryError
from patchcanary.bench.statistics import auroc, average_precision, f1, rate_by_photo, roc
from patchcanary.fitting.scoring.regression import Example, branches_of, fit_scorings
from patchcanary.guard.calibration import Calibration, CleanScores, photos_needed, upper_bound
from patchcanary.guard.scoring import shipped_scoring
from patchcanary.guard.settings import CHECKS, parse_checks

FITTED = shipped_scoring(has_copy=True)


def test_the_threshold_keeps_its_rate_nine_times_in_ten():
    rng, true_rates = np.random.default_rng(0), []
    for _ in range(300):
        clean = sorted(rng.random(200), reverse=True)
        true_rates.append(1 - Calibration(fitted=FITTED, photos=200, views=1).threshold(clean, 0.05))
    assert np.mean(np.array(true_rates) <= 0.05) >= 0.9
    assert np.mean(true_rates) > 0.02


def test_the_bound_is_the_beta_quantile():
    rng = np.random.default_rng(0)
    for photos in rng.integers(2, 5000, 200):
        alarms = rng.integers(photos // 2 + 1) / 2
        assert upper_bound(alarms, photos) == pytest.approx(beta.ppf(0.9, alarms + 1, photos - alarms), rel=1e-4)


def test_too_few_photos_put_the_threshold_above_them_all():
    assert photos_needed(0.02) == 114
    assert upper_bound(0, 114) < 0.02 < upper_bound(0, 113)
    assert Calibration(fitted=FITTED, photos=10, views=1).threshold([3.0, 1.0], 0.02) > 3


@pytest.mark.parametrize("rate", [0, -1, 2, float("nan")])
def test_a_rate_must_be_a_small_share(tiny, rate):
    with pytest.raises(PatchcanaryError, match=r"0\.02"):
        Calibration(fitted=FITTED).rule(CHECKS, tiny, rate)


@pytest.mark.parametrize(
    ("size", "confidence", "threshold", "is_covered"),
    [(640, 0.25, 1, True), (640, 0.4, 3, True), (640, 0.7, 2, True), (640, 0.1, 1, False), (352, 0.25, 4, False)],
)
def test_a_confidence_between_two_calibrated_ones_gets_the_stricter_threshold(
    tiny, size, confidence, threshold, is_covered
):
    highest = {(640, 0.25): 1, (640, 0.5): 3, (640, 0.7): 2, (320, 0.25): 4}
    clean = [
        CleanScores(size=side, confidence=score, highest={"canary": [odds]}) for (side, score), odds in highest.items()
    ]
    calibration = Calibration(fitted=FITTED, photos=10, views=1, clean=clean)
    detector = tiny.with_settings(size=size, confidence=confidence)
    assert calibration.rule(("canary",), detector).threshold == pytest.approx(threshold, abs=0.01)
    assert calibration.covers(detector) == is_covered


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


def test_the_roc_has_every_corner_and_the_area_of_the_auroc():
    corners = [(0, 0), (0, 0.25), (0.25, 0.25), (0.25, 0.5), (0.5, 0.5), (0.5, 0.75), (1, 1)]
    assert roc([0, 0, 0.4, 0.8], [0, 0.3, 0.5, 0.9]) == corners
    for levels in (1, 2, 5, 1000):
        clean, attacked = (np.random.default_rng(size).integers(levels, size=size).tolist() for size in (30, 41))
        alarms, recalls = np.transpose(roc(clean, attacked))
        assert np.trapezoid(recalls, alarms) == pytest.approx(auroc(clean, attacked))


def test_average_precision_is_cocos():
    person, crowd = ("person", [0, 0, 100, 100], False), ("person", [200, 0, 400, 100], True)
    nearly, in_the_crowd = ("person", 0.8, [0, 0, 100, 72]), ("person", 0.9, [210, 0, 260, 100])
    assert average_precision([([person, crowd], [nearly, in_the_crowd])]) == pytest.approx((1, 0.5))
    assert average_precision([([person], [nearly]), ([person], [])])[0] == pytest.approx(51 / 101)
    assert (average_precision([([person], [])]), average_precision([([], [nearly])])) == ((0, 0), None)


def test_a_cleaner_calibration_set_never_gives_a_higher_threshold():
    rng = np.random.default_rng(0)
    for photos in (10, 120, 600):
        scores = sorted(rng.normal(-3, 3, 12), reverse=True)
        calibration = Calibration(fitted=FITTED, photos=photos, views=2)
        thresholds = [calibration.threshold(scores[start:], 0.02) for start in range(13)]
        assert thresholds == sorted(thresholds, reverse=True)


def test_only_a_rate_stricter_than_the_guards_own_needs_photos_behind_it():
    few = Calibration(fitted=FITTED, false_alarms=0.02, photos=11, views=2)
    for rate in (0.02, 0.05):
        few.require_support(rate)
    for calibration, rate, photos in ((few, 0.01, 500), (Calibration(fitted=FITTED), 0.05, 98)):
        with pytest.raises(PatchcanaryError, match=f"on {photos} or more"):
            calibration.require_support(rate)


def test_the_scoring_learns_what_tells_attacks_apart_and_never_counts_evidence_against_them():
    rng, examples = np.random.default_rng(0), []
    for photo in range(400):
        is_attack = photo % 4 == 0
        features = {name: rng.random() for name in branches_of(CHECKS)["all"]}
        features |= {"woodpecker": rng.normal(is_attack, 0.2), "fill_gain": rng.normal(-is_attack, 0.2)}
        examples.append(Example(str(photo), is_attack, [features] * 3, is_real=features["copy"] > 0.5))
    scoring = fit_scorings(examples, has_copy=True)[",".join(CHECKS)]
    branch = scoring.branches["all"]
    assert np.mean([(branch(example.features) > 0) == example.is_attack for example in examples]) > 0.95
    assert "fill_gain" not in branch.weights
    assert np.mean([(scoring.presence(example.features) > 0) == example.is_real for example in examples]) > 0.95
    for screens in scoring.screens:
        passed = np.array([screens["all"](example.features) > 0 for example in examples])
        assert passed[::4].all() and np.delete(passed, np.s_[::4]).mean() < 0.2


@pytest.mark.parametrize("has_copy", [True, False])
def test_each_shipped_scoring_reads_only_its_own_checks(has_copy):
    for checks, scoring in shipped_scoring(has_copy=has_copy).scorings.items():
        allowed = branches_of(checks.split(","))
        assert scoring.branches.keys() == scoring.screens[-1].keys() == allowed.keys()
        assert all(branch.weights.keys() <= allowed[name].keys() for name, branch in scoring.branches.items())
        assert has_copy or not any({"copy", "dressed"} & branch.weights.keys() for branch in scoring.branches.values())
