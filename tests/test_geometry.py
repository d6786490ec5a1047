import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from patchcanary.attacks.placement import Placement
from patchcanary.attacks.rendering import PRINT_LIKE, wear
from patchcanary.ops import boxes as geometry
from patchcanary.ops.windows import Window
from patchcanary.probes.framing import Framing, canary_framing, woodpecker_framing
from patchcanary.training.pasting import corners, paste, paste_warped

SEEDS = range(25)


def random_boxes(rng, count, height=480, width=640):
    points = rng.uniform(0, [width, height], (count, 2, 2))
    return torch.tensor(np.concatenate([points.min(1), points.max(1) + 1], 1), dtype=torch.float32)


@pytest.mark.parametrize("seed", SEEDS)
def test_overlaps_agree_with_torchvision(seed):
    rng = np.random.default_rng(seed)
    a, b = random_boxes(rng, rng.integers(6)), random_boxes(rng, rng.integers(6))
    torch.testing.assert_close(geometry.iou(a, b), box_iou(a, b))
    shared = geometry.ioa(a, b) * geometry.areas(a)[:, None]
    torch.testing.assert_close(shared, geometry.ioa(b, a).T * geometry.areas(b))


@pytest.mark.parametrize("seed", SEEDS)
def test_merging_covers_every_box_and_leaves_no_overlap(seed):
    rng = np.random.default_rng(seed)
    boxes = geometry.around(geometry.centres(random_boxes(rng, 9)), torch.tensor(rng.uniform(20, 120, (9, 2))).float())
    scores = torch.tensor(rng.random(9))
    merged, best = geometry.merge(boxes, scores, 0.04)
    assert (geometry.ioa(boxes, merged).amax(1) > 0.999).all()
    assert geometry.ioa(merged, merged).fill_diagonal_(0).max() < 0.04
    assert best.max() == scores.max()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_shows_a_box_where_it_says(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 700, 2).tolist()
    x, y = int(rng.integers(width - 20)), int(rng.integers(height - 20))
    frame = np.zeros((height, width, 3), np.uint8)
    frame[y : y + 20, x : x + 20] = 255
    box = torch.tensor([x, y, x + 20, y + 20.0])
    window = Window.around(geometry.centres(box), rng.uniform(0.4, 2), (128, 160), (height, width))
    rows, columns = (window.cut(frame)[0] > 0.6).nonzero().T
    seen = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
    torch.testing.assert_close(seen, window.from_frame(box), atol=1.5, rtol=0)
    torch.testing.assert_close(window.to_frame(window.from_frame(box)), box, atol=1e-3, rtol=0)


@pytest.mark.parametrize("framing", [canary_framing(), woodpecker_framing(), Framing(window=None, probe=80, step=30)])
@pytest.mark.parametrize("frame", [(360, 640), (640, 360), (640, 640)])
def test_a_probe_stays_whole_at_the_borders(framing, frame):
    rng = np.random.default_rng(0)
    edges = torch.tensor([[0, 0, 21, 49], [frame[1] - 21, frame[0] - 49, frame[1], frame[0]]])
    for suspect in torch.cat([random_boxes(rng, 60, *frame), edges.repeat(10, 1)]):
        window, place = framing.stage(suspect, frame, rng)
        assert torch.equal(geometry.clip(place, window.height, window.width), place)
        in_frame = window.to_frame(place)
        if geometry.sizes(in_frame).max() < min(frame):
            torch.testing.assert_close(geometry.clip(in_frame, *frame), in_frame, atol=2, rtol=0)
        assert window.cut(np.zeros((*frame, 3), np.uint8)).shape == (3, window.height, window.width)


def test_a_probe_takes_each_of_five_positions():
    rng, framing = np.random.default_rng(0), Framing(window=None, probe=80, step=30)
    places = [framing.stage(torch.tensor([200.0, 100, 400, 300]), (480, 640), rng)[1] for _ in range(60)]
    centres = {tuple(geometry.centres(place).tolist()) for place in places}
    assert centres == {(300, 200), (270, 200), (330, 200), (300, 170), (300, 230)}


@pytest.mark.parametrize("box", [[5, 7, 21, 19], [-6, -4, 10, 8], [30, 22, 46, 34], [60, 60, 76, 72]])
def test_both_ways_of_pasting_agree_and_keep_black_opaque(box):
    image, box = torch.ones(3, 30, 40), torch.tensor(box, dtype=torch.float32)
    picture = torch.rand(3, 12, 16, generator=torch.Generator().manual_seed(0)).round()
    warped, opacity = paste_warped(image, picture, corners(box))
    torch.testing.assert_close(warped, paste(image, picture, box), atol=1e-4, rtol=0)
    assert float(opacity.sum()) == pytest.approx(float(geometry.areas(geometry.clip(box, 30, 40))), abs=0.01)
    assert (image == 1).all()


def test_the_default_placement_is_the_benchmarks():
    box = Placement().box_on(torch.tensor([100.0, 0, 200, 400]), np.random.default_rng(0))
    assert box.tolist() == [100, 130, 200, 230]


def test_a_sharp_patch_changes_only_its_square_and_a_print_loses_contrast():
    photo, wearer = np.full((400, 300, 3), 200, np.uint8), torch.tensor([[100.0, 0, 200, 400]])
    sharp, mask = wear(photo, torch.zeros(3, 8, 8), wearer, np.random.default_rng(0))
    expected = photo.copy()
    expected[130:230, 100:200] = 0
    assert np.array_equal(sharp, expected)
    assert mask.sum() == 100 * 100
    printed, _ = wear(photo, torch.zeros(3, 8, 8), wearer, np.random.default_rng(0), rendering=PRINT_LIKE)
    assert 10 < printed[180, 150, 0] < 41
