import numpy as np
import pytest

from patchcanary.ops.pixels import Mark, draw_marks


@pytest.mark.parametrize("seed", range(20))
def test_every_label_of_a_crowd_shows_whole_even_at_the_borders(seed):
    rng, picture = np.random.default_rng(seed), np.zeros((240, 320, 3), np.uint8)
    corner = rng.choice([0, 0.5, 1], 2) * [318, 238]
    corners = (corner + rng.uniform(-15, 15, (6, 2))).clip(0, [318, 238])
    marks = [Mark((x, y, x + 1, y + 1), "person 0.87", (10 * index + 10, 0, 0)) for index, (x, y) in enumerate(corners)]

    def area_of(mark, marks):
        return (draw_marks(picture, marks) == mark.colour).all(2).sum()

    for mark in marks:
        assert area_of(mark, marks) == pytest.approx(area_of(mark, [mark]), abs=8)
