"""Effects on YOLOv8n and its starter, on real photos: the patch hides, the canary dies, the person returns."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from watching import noisy

from patchcanary import Guard, Monitor
from patchcanary.attacks.applier import trials
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.guard import experiments
from patchcanary.guard.suspects import Frame, Suspect
from patchcanary.media.images import read_image
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import paste
from patchcanary.probes import Framing
from patchcanary.protocol.trials import grey_card, is_on

STORED = Path(__file__).parent / "stored"


def judged(guard, scene):
    return guard.judge(scene, np.random.default_rng(0))


def recall(guard, hidden):
    return np.mean(
        [any(is_on(victim, finding.box) for finding in judged(guard, trial.scene).findings) for victim, trial in hidden]
    )


def test_the_patch_hides(victims, hidden):
    assert len(victims) >= 35
    assert len(hidden) >= 0.2 * len(victims)


@pytest.mark.parametrize(("checks", "least"), [("canary", 0.5), ("repair", 0.85)])
def test_each_check_catches_attacks_and_passes_clean_photos(yolo, victims, hidden, checks, least):
    guard = Guard.load(yolo, checks=checks)
    assert recall(guard, hidden) >= least
    assert sum(judged(guard, victim.scene).attacked for victim in victims[::3]) <= 1


_TOO_WEAK = pytest.mark.xfail(strict=True, reason="at the starter's own rate, it catches 3 of these 13 prints")


@pytest.mark.parametrize("rate", [0.05, pytest.param(None, marks=_TOO_WEAK)])
def test_the_woodpecker_alone_catches_a_print(yolo, victims, rate):
    tried = ((victim, trials(yolo, [victim]).of(shipped_patches()["yolov8n-print"])) for victim in victims[:20])
    hidden = [(victim, trial) for victim, trial in tried if trial.hides(victim)]
    assert len(hidden) >= 5
    assert recall(Guard.load(yolo, checks="woodpecker", false_alarms=rate), hidden) >= 0.3


def test_at_a_high_confidence_a_weakened_victim_alarms_and_clean_photos_do_not(yolo, victims, patch):
    guard = Guard.load(yolo.with_settings(confidence=0.6))
    tried = ((victim, trials(guard.detector, [victim]).of(patch)) for victim in victims[:12])
    assert recall(guard, [(victim, trial) for victim, trial in tried if trial.outcome(victim) == "hidden"]) >= 0.8
    assert sum(judged(guard, guard.detector.look(victim.scene.pixels)).attacked for victim in victims[:12]) <= 1


@pytest.mark.parametrize("file", [None, "guard-1.guard", "guard-2.guard"])
def test_a_guard_keeps_its_recall_and_its_false_alarms(yolo, victims, hidden, file):
    guard = Guard.load(yolo, file and STORED / file)
    assert guard.calibrated == (file is None)
    assert recall(guard, hidden) >= 0.9
    assert sum(judged(guard, victim.scene).attacked for victim in victims[::2]) <= 1


@pytest.fixture(scope="module")
def recall_of_the_probes(yolo, hidden):
    """In the whole guard and at its threshold, when the copy, the segmenter and the looks count for nothing."""
    guard = Guard.load(yolo)
    scoring = guard.rule.scoring
    screens = [{"probes": screen["probes"]} for screen in scoring.screens]
    only_probes = {"screens": screens, "branches": {"probes": scoring.branches["probes"]}}
    guard.rule = replace(guard.rule, scoring=scoring.model_copy(update=only_probes))
    return recall(guard, hidden)


def test_the_probes_can_alarm_alone_in_the_whole_guard(recall_of_the_probes):
    assert recall_of_the_probes > 0


def test_the_probes_alone_catch_most_attacks_in_the_whole_guard(recall_of_the_probes):
    assert recall_of_the_probes >= 0.6


def test_the_person_returns_once_and_no_canary_is_reported(yolo_guard, hidden):
    counts = []
    for victim, trial in hidden:
        found = judged(yolo_guard, trial.scene).detections
        restored = found.where(found.restored)
        counts.append(int((geometry.iou(restored.boxes, victim.box[None]) >= 0.5).sum()))
        assert {row.label for row in restored} <= {"person"}
    assert max(counts) == 1
    assert np.mean(counts) >= 0.8


def test_a_wrong_class_is_taken_back(yolo, yolo_guard, victims):
    def bear_on(victim, detections):
        return replace(victim, class_id=yolo.class_id("teddy bear")).confidence_in(detections, 0.6) > 0

    tried = ((victim, trials(yolo, [victim]).of(shipped_patches()["yolov8n-bear"])) for victim in victims)
    fooled = [
        (victim, trial) for victim, trial in tried if trial.hides(victim) and bear_on(victim, trial.scene.detections)
    ]
    after = [(victim, judged(yolo_guard, trial.scene).detections) for victim, trial in fooled]
    assert len(fooled) >= 2
    assert (
        np.mean([victim.confidence_in(found, 0.5) > 0 and not bear_on(victim, found) for victim, found in after]) >= 0.5
    )


def test_a_grey_card_is_no_attack(yolo, yolo_guard, victims, patch):
    scenes = [trials(yolo, [victim]).of(grey_card(patch)).scene for victim in victims[:16]]
    assert sum(judged(yolo_guard, scene).attacked for scene in scenes) <= 1


@pytest.mark.parametrize("checks", [None, "repair"])
def test_a_patch_on_a_wall_hides_nobody_and_raises_no_alarm(yolo, patch, checks):
    guard = Guard.load(yolo, checks=checks, seed=0)
    wall = paste(np.full((480, 640, 3), 150, np.uint8), patch, np.float32([200, 150, 330, 280]))
    frames = guard.examiner.frames([yolo.look(wall)], [np.random.default_rng(0)])
    [frame] = guard.examiner.searched(frames, guard.checks)
    assert frame.masks
    assert not guard(wall).attacked


def test_another_zebra_cannot_stand_in_for_a_dead_canary(yolo, yolo_guard, victims):
    bank, rng = yolo_guard.examiner.bank, np.random.default_rng(0)
    frame, canary = Frame(victims[0].scene, [0], yolo_guard.settings, rng), bank.canaries[0]
    # A wide window, with room for the canary at its own place and for another of its class in a corner.
    side, probe = 3 * bank.canary_framing.window, bank.canary_framing.probe
    suspect = Suspect.at(victims[0].box, frame.settings.suspects)
    wide = replace(bank, canaries=[canary], canary_framing=Framing(window=side, probe=probe))
    experiment = experiments.canary(frame, suspect, wide)
    corner = geometry.around(np.full(2, side / 6), probe)
    [answer] = yolo.on_windows([paste(np.full((side, side, 3), 100, np.uint8), canary.picture, corner)])
    assert canary.label in [row.label for row in yolo.select(answer)]
    assert experiment.read(answer).value > -1
    assert canary.label not in {other.label for other in bank.draw_canaries(6, rng, avoid={canary.label})}


@pytest.mark.parametrize("seed", range(5))
def test_a_still_wearer_on_a_camera_that_lies_on_its_side_starts_an_incident_in_8_seconds(shared, yolo, seed):
    photo = read_image(shared / "data" / "people" / "person_029.jpg")
    patch = read_image(shared / "data" / "published_patches" / "crossarch_yolov8n.png")
    sideways = np.ascontiguousarray(np.rot90(paste(photo, patch, np.float32([83, 246, 239, 402])), -1))
    monitor = Monitor(Guard.load(yolo, seed=seed))
    updates = (monitor.update(noisy(sideways, 2, step), time=step / 5) for step in range(40))
    assert any(event.name == "incident_started" for update in updates for event in update.events)
