import pytest
import torch

from patchcanary.attacks.printability import median_filter, non_printability, total_variation
from patchcanary.attacks.shipped import shipped_patches
from patchcanary.core import training
from patchcanary.core.picture import LearnedPicture
from patchcanary.core.pixels import resize, to_tensor
from patchcanary.core.training import Budget, Run, optimise
from patchcanary.fitting.segmenter import SelfAttack, evade, mask_loss, train_segmenter
from patchcanary.fitting.textures import Textures
from patchcanary.repair.segmenter import Segmenter, SegmenterShape


def test_a_killed_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_SAVES", -1)
    calls = []

    def train(checkpoint, die_at=2.0):
        picture = LearnedPicture(torch.full((3, 8, 8), 0.5))

        def loss_at(rng, spent):
            if spent >= die_at:
                raise KeyboardInterrupt
            calls.append(spent)
            return (picture() - torch.from_numpy(rng.random((3, 8, 8)))).square().mean()

        optimise(
            picture,
            loss_at,
            Run("", Budget(steps=20), 1, checkpoint),
            rate=0.05,
            after_step=lambda _: picture.project(),
        )
        return picture()

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "a.pt", die_at=0.5)
    resumed = train(tmp_path / "a.pt")
    assert len(calls) == 20
    assert torch.equal(resumed, train(None))


def test_smoothness_and_printability_terms():
    stripes = torch.tensor([0.0, 1.0]).repeat(3, 10, 5)
    assert total_variation(stripes) == pytest.approx(0.9)
    assert non_printability(torch.full((3, 4, 4), 104 / 255)) < 1e-3
    assert non_printability(torch.ones(3, 4, 4)) == pytest.approx(61 / 255 / 3**0.5, abs=1e-4)
    speck = torch.zeros(3, 300, 300)
    speck[:, 100:103, 100:103] = 1
    assert not median_filter(speck).any()


@pytest.fixture
def pasted(portrait):
    image, mask = resize(to_tensor(portrait), 128, 128).clone(), torch.zeros(128, 128)
    image[:, 70:118, 30:78], mask[70:118, 30:78] = resize(shipped_patches()["yolov8n-plain"], 48, 48), 1
    return image[None], mask[None]


def test_a_segmenter_learns_from_nothing(detr, portrait, pasted):
    torch.manual_seed(0)
    segmenter = Segmenter(SegmenterShape(width=4, size=128, fold=2)).eval()
    scenes = [detr.with_settings(size=160).look(portrait)]
    textures = Textures(list(shipped_patches().values()), scenes)
    train_segmenter(segmenter, scenes, textures, Run("", Budget(steps=120)), rate=1e-2)
    heat, inside = segmenter(pasted[0]).sigmoid()[0], pasted[1][0, ::2, ::2] > 0
    assert heat[inside].mean() > 2 * heat[~inside].mean()


def test_the_self_attack_hurts_the_segmenter_and_stays_in_the_patch(pasted):
    segmenter, (images, masks) = Segmenter.load(), pasted
    evading = evade(segmenter, images, masks, SelfAttack(steps=10))
    assert mask_loss(segmenter, evading, masks) > 2 * mask_loss(segmenter, images, masks)
    assert not ((evading - images) * (1 - masks)).any()


def test_the_shipped_segmenter_does_not_go_by_the_edge_of_a_square(pasted):
    segmenter, (images, masks) = Segmenter.load(), pasted
    inside = masks[:, 2::4, 2::4] > 0
    assert segmenter(images).sigmoid()[inside].mean() > 0.6
    for colour in ([0.5, 0.5, 0.5], [1, 1, 1], [0.8, 0.2, 0.2]):
        card = torch.lerp(images, torch.tensor(colour).view(3, 1, 1).float(), masks)
        assert segmenter(card).sigmoid()[inside].mean() < 0.2
