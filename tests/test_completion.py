import itertools

import numpy as np
import pytest

from patchcanary.repair.regions import complete_patches, complete_shape


def brute_force(mask, shapes):
    rectangles = []
    for height, width in shapes:
        for top, left in itertools.product(range(mask.shape[0] - height + 1), range(mask.shape[1] - width + 1)):
            rectangles.append(np.zeros_like(mask))
            rectangles[-1][top : top + height, left : left + width] = True
    for attempt in range(15):
        if accepted := [block for block in rectangles if (block ^ mask).sum() / block.sum() < 1 - 0.9 * 0.7**attempt]:
            return np.any(accepted, 0)
    return np.zeros_like(mask)


@pytest.mark.parametrize("seed", range(60))
def test_completion_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(8, 18, 2)) < rng.choice([0, 0.02, 0.2])
    top, left, height, width = rng.integers([0, 0, 1, 1], [6, 6, 10, 10])
    mask[top : top + height, left : left + width] ^= (
        rng.random(mask[top : top + height, left : left + width].shape) < 0.85
    )
    shapes = [tuple(shape) for shape in rng.integers(1, 11, (4, 2)).tolist()]
    assert np.array_equal(complete_shape(mask, shapes), brute_force(mask, shapes))


def test_two_distant_patches_are_each_completed():
    truth = np.zeros((100, 160), bool)
    truth[10:40, 10:40] = truth[50:90, 120:135] = True
    ragged = truth & (np.random.default_rng(0).random(truth.shape) < 0.7)
    patches = list(complete_patches(ragged))
    assert len(patches) == 2
    assert np.array_equal(patches[0] | patches[1], truth)


def test_a_patch_that_is_not_a_rectangle_is_covered_whole():
    y, x = np.mgrid[:80, :80]
    for shape in (np.hypot(x - 40, y - 40) < 25, abs(x - 40) + abs(y - 40) < 30, (abs(x - y) < 5) & (x > 9)):
        [patch] = complete_patches(shape)
        assert patch[shape].all()
        assert patch.sum() < 1.8 * shape.sum()


def test_a_speck_is_not_a_patch():
    mask = np.zeros((50, 50), bool)
    assert not list(complete_patches(mask))
    mask[20:22, 20:22] = True
    assert not list(complete_patches(mask))
