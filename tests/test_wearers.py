"""Finding real people in footage and dressing them, on drawn scenes and the tiny detector."""

import pickle

import numpy as np
import pytest
import tiny as drawn

from patchcanary.attacks.footage.clips import filmed
from patchcanary.attacks.footage.following import Follower
from patchcanary.attacks.footage.walks import find_wearers, silhouette
from patchcanary.core.detections import Detections
from patchcanary.media.video import decode_h264, encode_h264
from patchcanary.ops import boxes as geometry

TOP, HEIGHT = 30, 120
GREEN = np.full((8, 8, 3), (0, 255, 0), np.uint8)


def footage(path, lefts):
    """A video with someone's left edge at each of these places, or with nobody, and their box in each frame."""
    frames = [np.full((*drawn.SHAPE, 3), 150, np.uint8) for _ in lefts]
    boxes = [
        None if left is None else drawn.draw_person(pixels, left, TOP, HEIGHT, np.random.default_rng(2))
        for pixels, left in zip(frames, lefts, strict=True)
    ]
    path.write_bytes(encode_h264(frames, 6))
    return path, boxes


def dressed(wearer, texture, condition="garment"):
    """The frames after H.264, and the wearer's box in each."""
    walk = wearer.walk()
    return decode_h264(filmed(walk, texture, condition)), walk.boxes


@pytest.fixture(scope="module")
def crossing(tmp_path_factory, tiny):
    """The wearer who is in frames 10 to 30 of 45, and the true boxes."""
    lefts = [*[None] * 10, *range(20, 188, 8), *[None] * 14]
    video, boxes = footage(tmp_path_factory.mktemp("footage") / "a.mp4", lefts)
    [wearer] = find_wearers(video, tiny, [0])
    return pickle.loads(pickle.dumps(wearer)), boxes


def test_a_wearer_has_a_box_in_every_frame_and_a_second_to_either_side(crossing):
    wearer, truth = crossing
    assert wearer.frames == range(10, 31)
    assert geometry.iou(wearer.boxes, np.array(truth[10:31])).diagonal().min() > 0.7
    frames, boxes = dressed(wearer, GREEN)
    assert [box is not None for box in boxes] == [False] * 6 + [True] * 21 + [False] * 6
    assert [is_green(pixels).any() for pixels in frames] == [box is not None for box in boxes]


@pytest.mark.parametrize(
    ("lefts", "expected"),
    [
        (range(0, 196, 4), [range(30), range(30, 49)]),
        ([*range(20, 124, 8), *[None] * 20], []),
        ([*[100] * 20, *[None] * 30], []),
        ([*[None] * 160, *range(20, 156, 8)], [range(160, 177)]),
    ],
    ids=["from the border and the first frame", "too brief", "standing", "late in the video"],
)
def test_a_wearer_moves_for_two_and_a_half_to_five_seconds(tmp_path, tiny, lefts, expected):
    video, _ = footage(tmp_path / "a.mp4", lefts)
    assert [wearer.frames for wearer in find_wearers(video, tiny, [0])] == expected


def is_green(pixels):
    return pixels[..., 1].astype(int) - pixels[..., [0, 2]].max(-1) > 110


@pytest.mark.parametrize(
    ("condition", "covered"),
    [("patch", {"chest"}), ("garment", {"chest", "shin"}), ("hooded", {"chest", "shin", "temple"})],
)
def test_what_each_way_of_wearing_covers(crossing, condition, covered):
    wearer, truth = crossing
    parts = {"chest": (0.5, 0.4), "shin": (0.29, 0.8), "temple": (0.33, 0.08), "face": (0.5, 0.11), "gap": (0.02, 0.85)}
    green, box = is_green(dressed(wearer, GREEN, condition)[0][16]), np.array(truth[20])
    places = {name: (box[:2] + geometry.sizes(box) * shares).round().astype(int) for name, shares in parts.items()}
    assert {name for name, (x, y) in places.items() if green[y, x]} == covered


def test_a_pattern_stays_on_the_body_while_the_box_widens_with_each_stride(crossing):
    wearer, truth = crossing
    strides = np.outer(np.arange(21) % 2, [-10, 0, 10, 0])
    striding = type(wearer)(
        wearer.frames, np.float32(truth[10:31]) + strides, 0, wearer.video, np.ones_like(wearer.silhouettes)
    )
    stripes = np.zeros((8, 8, 3), np.uint8)
    stripes[:, :4, 1] = 255
    frames, _ = dressed(striding, stripes)
    chests = [
        is_green(pixels)[TOP + 45, box[0] + 3 : box[0] + 47]
        for pixels, box in zip(frames[6:], truth[10:31], strict=False)
    ]
    assert 0.3 < chests[0].mean() < 0.7
    assert min((chest == chests[0]).mean() for chest in chests) > 0.85


def test_a_silhouette_fills_a_hole_in_the_torso_but_not_the_gap_between_the_legs():
    background, person = np.zeros((96, 48, 3), np.uint8), np.full((96, 48, 3), 200, np.uint8)
    person[25:40, 16:32] = person[60:88, 16:32] = 0
    mask = silhouette(person, background, geometry.whole(96, 48))
    assert (mask[32, 24], mask[75, 24]) == (True, False)


def test_someone_who_walks_their_own_width_between_detections_keeps_one_track():
    follower, pixels = Follower(0.5), np.zeros((*drawn.SHAPE, 3), np.uint8)
    for step in range(6):
        found = Detections.of([[25 * step, 0, 25 * step + 30, 100]], [0.9], [0], ["person"])
        assert [trajectory.number for trajectory in follower.add(pixels, found, step / 3)] == [0]
