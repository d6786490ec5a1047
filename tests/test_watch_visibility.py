import pytest
from watching import write_clip

from patchcanary import Detections, Guard
from patchcanary.cli.options import DetectorOptions
from patchcanary.watch.feed import Visibility


@pytest.mark.parametrize(
    ("seen", "frames", "restored", "warned"),
    [
        (9, 100, False, True),
        (10, 100, False, False),
        (120, 3000, False, False),
        (50, 100, True, True),
        (0, 0, False, False),
    ],
)
def test_a_class_is_hardly_seen_if_the_detector_itself_seldom_finds_it(tiny, seen, frames, restored, warned):
    visibility = Visibility(Guard.load(tiny))
    for number in range(frames):
        class_id = 0 if number < seen else 1
        visibility.add(
            Detections.of([(0, 0, 9, 9)] * 2, [0.9] * 2, [class_id] * 2, tiny.class_names, restored=restored)
        )
    assert len(visibility.warnings()) == warned


def test_a_camera_that_runs_on_is_warned_about_once(tiny, caplog):
    visibility = Visibility(Guard.load(tiny), "yard")
    caplog.clear()
    for _ in range(3700):
        visibility.add(Detections.none())
    visibility.log_warnings()
    assert [message[:63] for message in caplog.messages] == [
        "yard: The detector found a person in none of 3600 frames. If on"
    ]


def test_watch_names_the_class_that_the_detector_does_not_see(run, tiny, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectorOptions, "load", lambda self: tiny)
    clip = write_clip(tmp_path / "door.mp4", [scenes[0]] * 4, rate=2)
    status, _, errors = run("watch", clip, "--protect", "person", "--protect", "zebra", "--out", tmp_path / "out")
    assert (status, "door: The detector found a zebra in none of 4 frames" in errors) == (0, True)
    assert "found a person" not in errors
