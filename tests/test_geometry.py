import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, nms

from patchcanary.gradients import tensors
from patchcanary.gradients.tensors import to_pixels, to_tensor
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Window, paste
from patchcanary.probes import Framing, canary_framing, woodpecker_framing
from patchcanary.repair.regions import Region

SEEDS = range(25)


def random_boxes(rng, count, height=480, width=640):
    points = rng.uniform(0, [width, height], (count, 2, 2))
    return np.concatenate([points.min(1), points.max(1) + 1], 1, dtype=np.float32)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_overlaps_agree_with_torchvision(seed, kind):
    rng = np.random.default_rng(seed)
    a, b = kind(random_boxes(rng, rng.integers(6))), kind(random_boxes(rng, rng.integers(6)))
    np.testing.assert_allclose(geometry.iou(a, b), box_iou(torch.as_tensor(a), torch.as_tensor(b)), atol=1e-6)
    shared = geometry.ioa(a, b) * geometry.areas(a)[:, None]
    np.testing.assert_allclose(shared, geometry.ioa(b, a).T * geometry.areas(b), rtol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_clusters_hold_each_box_once_and_are_led_by_what_nms_keeps(seed):
    rng = np.random.default_rng(seed)
    boxes, scores = random_boxes(rng, 30), rng.random(30, np.float32)
    groups = geometry.cluster(boxes, scores, overlap=0.3)
    assert sorted(np.concatenate(groups)) == list(range(30))
    assert [group[0] for group in groups] == nms(torch.from_numpy(boxes), torch.from_numpy(scores), 0.3).tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_shows_a_box_where_it_says(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 700, 2).tolist()
    x, y = int(rng.integers(width - 20)), int(rng.integers(height - 20))
    frame = np.zeros((height, width, 3), np.uint8)
    frame[y : y + 20, x : x + 20] = 255
    box, zoom = np.float32([x, y, x + 20, y + 20]), rng.uniform(0.4, 2, 2)
    window = Window.around(geometry.centres(box), zoom, (128, 160), (height, width), mirrored=seed % 2)
    for shown in (window.cut(frame)[..., 0] > 150, Region.filling(box).seen_in(window)):
        rows, columns = shown.nonzero()
        seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(seen, window.from_frame(box), atol=1.5)
    np.testing.assert_allclose(window.to_frame(window.from_frame(box)), box, atol=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_region_that_is_cut_to_a_box_keeps_its_outline_there(seed):
    rng = np.random.default_rng(seed)
    region = Region(np.float32([20, 10, 100, 70]), rng.random((15, 20)) < 0.6, 0.9)
    left, top, right, bottom = 20 + 4 * rng.integers(-3, 9), 10 + 4 * rng.integers(-2, 7), 64, 50
    expected = np.zeros((80, 120), bool)
    expected[top:bottom, left:right] = region.mask((80, 120))[top:bottom, left:right]
    assert np.array_equal(region.within(np.float32([left, top, right, bottom])).mask((80, 120)), expected)


@pytest.mark.parametrize("framing", [canary_framing(), woodpecker_framing(), Framing(window=None, probe=80, step=30)])
@pytest.mark.parametrize("frame", [(360, 640), (640, 360), (640, 640)])
def test_a_probe_stays_whole_at_the_borders(framing, frame):
    rng = np.random.default_rng(0)
    edges = [[0, 0, 21, 49], [frame[1] - 21, frame[0] - 49, frame[1], frame[0]]]
    for suspect in geometry.stack([*random_boxes(rng, 60, *frame), *edges * 10]):
        window, place = framing.stage(suspect, frame, rng)
        assert np.array_equal(geometry.clip(place, *window.shape), place)
        in_frame = window.to_frame(place)
        if geometry.sizes(in_frame).max() < min(frame):
            np.testing.assert_allclose(geometry.clip(in_frame, *frame), in_frame, atol=2)
        assert window.cut(np.zeros((*frame, 3), np.uint8)).shape == (*window.shape, 3)


def test_a_probe_takes_each_of_five_positions():
    rng, framing = np.random.default_rng(0), Framing(window=None, probe=80, step=30)
    places = [framing.stage(np.float32([200, 100, 400, 300]), (480, 640), rng)[1] for _ in range(60)]
    centres = {tuple(geometry.centres(place).tolist()) for place in places}
    assert centres == {(300, 200), (270, 200), (330, 200), (300, 170), (300, 230)}


@pytest.mark.parametrize("box", [[5, 7, 21, 19], [-6, -4, 10, 8], [30, 22, 46, 34], [60, 60, 76, 72]])
def test_pasting_for_training_agrees_with_pasting_at_run_time_and_keeps_black_opaque(box):
    image, box = np.full((30, 40, 3), 255, np.uint8), np.float32(box)
    picture = 255 * np.random.default_rng(0).integers(2, size=(12, 16, 3), dtype=np.uint8)
    warped, opacity = tensors.paste_warped(to_tensor(image), to_tensor(picture), tensors.corners(torch.tensor(box)))
    assert np.array_equal(to_pixels(warped), paste(image, picture, box))
    assert float(opacity.sum()) == pytest.approx(float(geometry.areas(geometry.clip(box, 30, 40))), abs=0.01)
    assert (image == 255).all()
