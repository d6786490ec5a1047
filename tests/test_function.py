"""A detector that is a plain function, and so gives only final boxes."""

import numpy as np
import pytest
import tiny as drawn
import torch

from patchcanary import Guard, Monitor, PatchcanaryError, load_detector
from patchcanary.fitting.fit import fit
from patchcanary.fitting.settings import FitSettings
from patchcanary.ops import boxes as geometry

FRAME = np.zeros((200, 400, 3), np.uint8)
BOX = [10, 20, 50, 90]


def returning(result):
    return load_detector(lambda image: result, names=["person", "dog"], size=200)


@pytest.fixture(scope="module")
def letterboxing(tiny):
    """Like most users' functions, this one scales every image to its own input size."""

    def detect(image):
        found = tiny.detect(image)
        return found.boxes, found.scores, found.class_ids

    return load_detector(detect, names=drawn.NAMES, size=tiny.size, confidence=0.25)


@pytest.mark.parametrize(
    "result",
    [
        ([BOX], [0.75], [1]),
        [np.int32([BOX]), np.float16([0.75]), np.float64([1])],
        (torch.tensor([BOX], dtype=torch.bfloat16), torch.tensor([0.75], requires_grad=True), torch.tensor([1])),
        ([BOX, [0] * 4], [0.75, 0], [1, -1]),
        ([BOX, [60, 20, 90, 90]], [0.75, 0.1], [1, 0]),
    ],
    ids=["lists", "arrays", "tensors", "padded with zeros", "a box under the confidence"],
)
def test_a_functions_boxes_come_back_in_the_frames_pixels(result):
    [found] = returning(result).detect(FRAME)
    assert (found.label, found.score, found.box) == ("dog", 0.75, (20, 40, 100, 180))


@pytest.mark.parametrize("names", ["person", np.array(["person"]), {"0": "person"}, {0: "person"}.values()])
def test_names_may_come_in_any_ordered_form(names):
    assert load_detector(lambda image: None, names=names).class_names == ("person",)


@pytest.mark.parametrize("names", [{"person", "dog"}, {"person": 0}, {-1: "person"}])
def test_names_that_have_no_order_or_no_ids_are_refused(names):
    with pytest.raises(PatchcanaryError, match="from id to name"):
        load_detector(lambda image: None, names=names)


def test_overlapping_boxes_of_a_crowd_are_all_kept():
    assert len(returning(([BOX] * 400, [0.5] * 400, [0] * 400)).detect(FRAME)) == 400


@pytest.mark.parametrize("result", [([], [], []), (np.zeros((0, 4)), np.zeros(0), torch.zeros(0))])
def test_no_detections_are_a_clean_frame(result):
    verdict = Guard.load(returning(result))(FRAME)
    assert (verdict.status, len(verdict.detections)) == ("clean", 0)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (None, "unreadable NoneType"),
        ((None, None, None), "the shapes"),
        (([BOX], [0.9]), "unreadable tuple"),
        (([BOX], [0.9], ["person"]), "as numbers"),
        (([[BOX]], [[0.9]], [[0]]), r"the shapes \(\(1, 1, 4\)"),
        (([BOX], [0.9, 0.8], [0, 0]), "the shapes"),
        (([BOX], [np.nan], [0]), "NaN"),
        (([[0, 0, np.inf, 9]], [0.9], [0]), "infinity"),
        (([BOX], [90], [0]), "score outside 0..1"),
        (([BOX], [1], [0.9]), "fractional class id"),
        (([BOX], [0], [0.9]), "the scores, and then the class ids"),
        (([BOX], [0.9], [-1]), "negative class id"),
        (([BOX], [0.9], [2]), "class 2, which has no name"),
        (([[50, 20, 10, 70]], [0.9], [0]), "x1, y1, x2, y2"),
        (([[0.1, 0.2, 0.5, 1.01]], [0.9], [0]), "boxes in 0..1"),
    ],
)
def test_a_result_that_could_be_misread_is_an_error(result, cause):
    with pytest.raises(PatchcanaryError, match=cause):
        returning(result).detect(FRAME)


def test_a_function_that_fails_leaves_the_frame_unchecked():
    def detect(image):
        raise TimeoutError("the service did not answer")

    verdict = Guard.load(load_detector(detect, names=["person"]))(FRAME)
    assert (verdict.status, verdict.error) == ("unchecked", "the service did not answer")


def test_what_a_function_cannot_do_is_refused():
    with pytest.raises(PatchcanaryError, match=r"names=\["):
        Guard.load(lambda image: ([], [], []))
    with pytest.raises(PatchcanaryError, match="no canary"):
        Guard.load(returning(None), checks="canary")
    with pytest.raises(PatchcanaryError, match="runs its own model"):
        Guard.load(returning(None), device="cuda")
    with pytest.raises(PatchcanaryError, match="whole number"):
        load_detector(returning(None), size=(320, 320))
    with pytest.raises(PatchcanaryError, match="no gradients"):
        returning(None).predict(torch.zeros(1, 3, 64, 64))


def test_windows_share_a_call_that_is_no_larger_than_they_need():
    shapes = []

    def detect(image):
        shapes.append(image.shape[:2])
        image[:] = 0
        return [], [], []

    detector, window = load_detector(detect, names=["person"], size=640), np.full((128, 96, 3), 9, np.uint8)
    for windows in ([window] * 5, [window], [np.zeros((352, 672, 3), np.uint8)]):
        detector.on_windows(windows)
    assert shapes == [(128, 640), (640, 96), (335, 640)]
    assert (detector.look(np.full((360, 640, 3), 9, np.uint8)).pixels == 9).all()


@pytest.mark.parametrize("count", [1, 2])
def test_a_function_that_rescales_still_detects_at_the_windows_scale(letterboxing, count):
    windows = [drawn.photo(seed, (160, 128)) for seed in range(count)]
    for found, (_, box) in zip(letterboxing.on_windows([pixels for pixels, _ in windows]), windows, strict=True):
        assert found.boxes[found.scores[:, 0].argmax()] == pytest.approx(box, abs=15)


def test_a_monitor_starts_an_incident(letterboxing, tiny_hidden):
    clean, attacked, _ = tiny_hidden[0]
    monitor = Monitor(Guard.load(letterboxing, seed=0))
    updates = [monitor.update(frame, time=index / 5) for index, frame in enumerate([clean] * 5 + [attacked] * 15)]
    started = [index for index, update in enumerate(updates) for event in update.events if "started" in event.name]
    assert len(started) == 1
    assert started[0] >= 5


def test_fit_calibrates_it_and_the_start_up_says_so(letterboxing, tiny_folder, tmp_path, caplog):
    assert not Guard.load(letterboxing).calibrated
    [warning] = caplog.messages
    assert "no canary, woodpecker or hardened copy" in warning
    assert "is not calibrated" in warning
    report = fit([tiny_folder / "photos"], letterboxing, tmp_path / "a.guard", FitSettings(max_photos=24, trials=1))
    guard = Guard.load(letterboxing, tmp_path / "a.guard")
    assert (guard.calibrated, guard.checks, report.training_photos, report.false_alarms) == (True, ("repair",), 0, 0)
    assert caplog.messages[-1].endswith("The false-alarm rate is calibrated.")


def test_yolov8n_as_a_function_gets_back_the_people_whom_a_patch_hides(yolo_path, hidden):
    from ultralytics import YOLO

    model = YOLO(yolo_path)

    def detect(image):
        boxes = model.predict(image[..., ::-1], device="cpu", verbose=False)[0].boxes
        return boxes.xyxy, boxes.conf, boxes.cls

    guard = Guard.load(load_detector(detect, names=model.names, size=640, confidence=0.25), seed=0)
    restored = 0
    for victim, trial in hidden[:5]:
        verdict = guard(trial.scene.pixels)
        boxes = verdict.detections.boxes[verdict.detections.restored]
        restored += verdict.attacked and (geometry.iou(boxes, victim.box[None]) > 0.5).any()
    assert restored >= 4
    assert guard(hidden[0][0].scene.pixels).status == "clean"
