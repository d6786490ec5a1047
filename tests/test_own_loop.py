"""`Monitor.update` with the detections and the track ids that a caller already has."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
import torch
from test_monitor import ROOM, guard, passes, walker  # noqa: F401
from ultralytics.engine.results import Results
from watching import noisy

from patchcanary import Detections, Monitor, PatchcanaryError, Verdict
from patchcanary.cli.demo import CLIP
from patchcanary.monitor.identities import Identities
from patchcanary.monitor.settings import MonitorSettings

# ruff: noqa: F811

EXAMPLE = Path(__file__).parents[1] / "examples" / "count_line.py"


def ours(found, ids):
    return replace(found, track_ids=ids)


def supervisions(found, ids):
    return sv.Detections(found.boxes, None, found.scores, found.class_ids, np.array(ids, int))


def ultralytics(found, ids):
    rows = torch.from_numpy(np.column_stack([found.boxes, ids, found.scores, found.class_ids]).astype(np.float32))
    return Results(ROOM, "frame", dict(enumerate(found.class_names)), boxes=rows)


@pytest.mark.parametrize("convert", [ours, supervisions, ultralytics])
def test_a_wearer_keeps_the_callers_id_with_no_pass_of_our_own(guard, tiny, walker, passes, convert):
    frames = [noisy(walker(10 + 8 * step, *[None] * (step < 6))[0], 1, step) for step in range(20)]
    people = [tiny.detect(pixels).only([0]) for pixels in frames]
    passes.clear()
    monitor = Monitor(guard)
    updates = [
        monitor.update(pixels, time=number / 6, detections=convert(found, [7] * len(found)))
        for number, (pixels, found) in enumerate(zip(frames, people, strict=True))
    ]
    found = [update.verdict.to_supervision() for update in updates]
    assert not passes
    assert {int(track_id) for frame in found for track_id in frame.tracker_id} == {7}
    assert sum(frame["restored"].any() for frame in found) >= 10
    assert [event.name for update in updates for event in update.events] == ["incident_started"]


def test_the_callers_boxes_come_back_exactly_even_from_a_blind_camera(guard, tiny):
    boxes = np.random.default_rng(0).uniform(-20, 700, (5, 2)).astype(np.float32)
    given = ours(
        Detections.of(np.hstack([boxes, boxes + 33.3]), [0.11] * 5, [0, 1, 0, 1, 0], tiny.class_names), range(5)
    )
    monitor, black = Monitor(guard), np.zeros((601, 777, 3), np.uint8)
    for second in range(6):
        verdict = monitor.update(black, time=second, detections=given).verdict
        found = verdict.to_supervision()
        assert (found.xyxy == given.boxes).all() and found.tracker_id.tolist() == [0, 1, 2, 3, 4]
    assert verdict.status == "unchecked"


@pytest.mark.parametrize("is_given", [False, True])
def test_with_no_ids_from_the_caller_a_walker_has_one_of_ours_all_along(guard, tiny, walker, is_given):
    frames = [walker(10 + 2 * step, *[None] * (step < 30))[0] for step in range(80)]
    monitor, ids = Monitor(guard), []
    for number, pixels in enumerate(frames):
        given = tiny.detect(pixels) if is_given else None
        found = monitor.update(pixels, time=number / 25, detections=given).verdict.to_supervision()
        assert (found.tracker_id > 0).all()
        ids += found.tracker_id[found.class_id == 0].tolist()
    assert len(ids) >= 70 and len(set(ids)) == 1


def test_an_id_that_the_caller_has_given_to_another_object_is_not_given_twice():
    identities, names = Identities(MonitorSettings()), ("person", "bear")
    person, bear = (Detections.of([[200, 50, 260, 210]], [0.9], [class_id], names) for class_id in (0, 1))

    def ids(found, clock, missed=None):
        verdict = Verdict("clean", detections=found, missed=missed or Detections.none(names))
        return identities.label(verdict, (360, 640), clock, is_callers=True).to_supervision().tracker_id.tolist()

    assert ids(ours(person, [5]), 0) == [5]
    assert ids(Detections.none(names), 0.2, missed=person) == [5]
    assert ids(ours(bear, [5]), 0.4, missed=person) == [5, 1_000_001]


def test_detections_of_another_kind_picture_or_model_are_refused(guard, tiny):
    person = Detections.of([[0, 0, 9, 9]], [0.9], [0], tiny.class_names)
    for given, cause in [
        (np.zeros((1, 6)), "not ndarray"),
        (replace(person, class_names=["forklift"]), "not 'forklift'"),
        (sv.Detections(person.boxes, class_id=np.array([80])), "no class 80"),
        (sv.Detections(person.boxes), "no class_id"),
        (person.with_boxes(person.boxes * np.nan), "not numbers"),
        (Results(ROOM[:64], "frame", {0: "person"}, boxes=torch.zeros(0, 6)), "the result is of a"),
    ]:
        with pytest.raises(PatchcanaryError, match=cause):
            Monitor(guard).update(ROOM, detections=given)
    assert Monitor(guard).update(ROOM, detections=sv.Detections.empty()).verdict.status == "clean"


def test_the_example_counts_a_wearer_whom_the_bare_tracker_loses(yolo_path, monkeypatch, capsys):
    def count():
        runpy.run_path(str(EXAMPLE))
        return int(capsys.readouterr().out.split()[-1])

    monkeypatch.setattr(sys, "argv", ["", str(yolo_path), str(CLIP)])
    assert count() == 1
    monkeypatch.setattr(Monitor, "_check", lambda *arguments: 1 / 0)  # Only the caller's own boxes then come back.
    assert count() == 0
