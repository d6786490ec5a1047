import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

from patchcanary import Detections, Scene
from patchcanary.attacks.printability import median_filter, non_printability, total_variation
from patchcanary.attacks.shipped import shipped_patches
from patchcanary.core import training
from patchcanary.fitting import darkroom
from patchcanary.fitting.album import Album
from patchcanary.fitting.darkroom import Dice
from patchcanary.fitting.segmenter import Regimen, evade, miss_loss, train_segmenter
from patchcanary.fitting.sparring import Sparring
from patchcanary.fitting.studio import Studio
from patchcanary.fitting.textures import Textures
from patchcanary.ops import boxes as geometry
from patchcanary.repair.segmenter import Segmenter, SegmenterShape, exposure
from patchcanary.training.loop import Budget, Run, optimise
from patchcanary.training.picture import LearnedPicture
from patchcanary.training.tensors import resize, to_tensor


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
    segmenter, scenes = Segmenter(SegmenterShape(size=128)), [detr.with_settings(size=160).look(portrait)]
    textures, run = Textures(list(shipped_patches().values())), Run("", Budget(steps=120))
    train_segmenter(segmenter, scenes, textures, run, rate=5e-3, regimen=Regimen(batch=6, window=96))
    heat, inside = segmenter(pasted[0]).sigmoid()[0], pasted[1][0, ::4, ::4] > 0
    assert heat[inside].mean() > 2 * heat[~inside].mean()


def test_a_paste_fills_its_box_and_changes_nothing_beyond_its_opacity():
    dice = Dice(np.random.default_rng(0), torch.device("cpu"))
    boxes = geometry.around(dice.uniform(40, 88, 60, 2), dice.uniform(20, 50, 60, 2))
    images, opacity = darkroom.pasted(torch.zeros(60, 3, 128, 128), torch.ones(60, 3, 16, 16), boxes, dice)
    assert (images <= opacity[:, None] + 1e-5).all()
    assert (opacity.sum((1, 2)) / geometry.areas(boxes)).median() == pytest.approx(1, abs=0.05)
    middles = torch.einsum("nyx,yxc->nc", opacity, (darkroom.unit_grid(128, dice.device) + 1) * 64)
    assert (middles / opacity.sum((1, 2))[:, None] - geometry.centres(boxes)).abs().max() < 5
    assert (darkroom.photographed(images, dice) - images).abs().mean() < 0.03


def test_a_window_of_the_album_shows_its_object_where_it_says():
    pixels, box = np.zeros((300, 400, 3), np.uint8), torch.tensor([[20.0, 150, 120, 290]])
    pixels[150:290, 20:120] = 255
    found = Detections.of(box, torch.ones(1), torch.zeros(1).long(), ["person"])
    dice = Dice(np.random.default_rng(0), torch.device("cpu"))
    album = Album([Scene(pixels, found, found, (300, 400))], 200, dice.device)
    images, boxes = album.cut(album.draw(30, dice, 0), dice.uniform(120, 150, 30, 1), 64, dice, wander=0.1)
    assert geometry.iou(masks_to_boxes(images[:, 0] > 0.5), boxes).diagonal().min() > 0.8
    assert 5 < (geometry.centres(boxes)[:, 0] < 32).sum() < 25


def test_a_sparring_patch_learns_to_pass_the_segmenter(yolo, victims):
    scenes, segmenter, rng = [victims[0].scene], Segmenter.load(), np.random.default_rng(0)
    studio = Studio(Album(scenes, 384, yolo.device), Textures([shipped_patches()["yolov8n-dog"]]), 96, 4, yolo.device)
    sparring = Sparring(studio, 2)

    def exposed():
        images, masks = sparring.shoot(Dice(np.random.default_rng(0), yolo.device), rng)
        miss_loss(logits := segmenter(images), masks).backward()
        sparring.learn()
        return exposure(logits, masks).mean().item()

    first, *_, last = (exposed() for _ in range(15))
    assert last < 0.8 * first
    assert (sparring.patches().view_as(sparring.origins) - sparring.origins).abs().max() <= 0.4 + 1e-6


def test_the_self_attack_hides_the_patch_and_changes_nothing_else(pasted):
    segmenter, (images, masks) = Segmenter.load(), pasted
    evading = evade(segmenter, images, masks, 10)
    assert exposure(segmenter(evading), masks).mean() < 0.5 * exposure(segmenter(images), masks).mean()
    assert not ((evading - images) * (1 - masks)).any()


def test_the_shipped_segmenter_does_not_go_by_the_edge_of_a_square(pasted):
    segmenter, (images, masks) = Segmenter.load(), pasted
    inside = masks[:, 2::4, 2::4] > 0
    assert segmenter(images).sigmoid()[inside].mean() > 0.6
    for colour in ([0.5, 0.5, 0.5], [1, 1, 1], [0.8, 0.2, 0.2]):
        card = torch.lerp(images, torch.tensor(colour).view(3, 1, 1).float(), masks)
        assert segmenter(card).sigmoid()[inside].mean() < 0.2
