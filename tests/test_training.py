import numpy as np
import pytest
import tiny as drawn
import torch

from patchcanary.attacks.applier import wear
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.reusable.sources import median_filter, non_printability, total_variation
from patchcanary.attacks.wearing import MONOCHROME, PRINT_LIKE, Garment, Places
from patchcanary.fitting.data.augmentation import photograph
from patchcanary.fitting.data.dressing import Clothed, clothed_in, wear_garment
from patchcanary.fitting.data.textures import Textures, training_patches
from patchcanary.fitting.segmenter.batches import SegmenterBatches
from patchcanary.fitting.segmenter.training import (
    AdversarialPatches,
    SegmenterTraining,
    evade,
    export_graph,
    miss_loss,
    train_segmenter,
)
from patchcanary.gradients import loop
from patchcanary.gradients.loop import Budget, Run, optimise
from patchcanary.gradients.segmenter import SegmenterNetwork, exposure
from patchcanary.gradients.tensors import LearnedPicture, seeded, to_tensor
from patchcanary.media.images import write_image
from patchcanary.media.sources import load_photos
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import resize
from patchcanary.protocol.trials import look_at, victims_of
from patchcanary.repair.regions import MaskSettings, find_regions
from patchcanary.repair.segmenter import Segmenter, SegmenterWeights


def test_a_killed_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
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
    image, mask = resize(portrait, 128, 128).copy(), torch.zeros(128, 128)
    image[70:118, 30:78], mask[70:118, 30:78] = resize(shipped_patches()["yolov8n-plain"], 48, 48), 1
    return to_tensor(image)[None], mask[None]


@pytest.fixture
def network():
    return SegmenterNetwork.from_weights(SegmenterWeights.load())


@pytest.fixture(scope="module")
def batches(tiny):
    scenes = [tiny.look(drawn.photo(seed)[0]) for seed in range(6)]
    clothed = [Clothed(scene, drawn.photo(seed)[1]) for seed, scene in enumerate(scenes)]
    return SegmenterBatches(scenes, clothed, Textures(list(training_patches().values()), scenes), size=192, side=96)


def test_the_network_and_both_graphs_give_the_same_map(network, portrait, tmp_path, monkeypatch):
    pixels = resize(portrait, 70, 90)
    wanted = network(to_tensor(pixels)[None]).sigmoid()[0].detach().numpy()
    assert Segmenter(network.to_weights()).on_windows([pixels])[0] == pytest.approx(wanted, abs=1e-3)
    export_graph(tmp_path / "graph.onnx")
    monkeypatch.setattr("patchcanary.repair.segmenter.SEGMENTER_GRAPH", tmp_path / "graph.onnx")
    assert Segmenter(SegmenterWeights.load()).on_windows([pixels])[0] == pytest.approx(wanted, abs=1e-3)


def test_a_segmenter_learns_from_nothing(batches):
    with seeded(0):
        network = SegmenterNetwork(192)
    settings = SegmenterTraining(rate=5e-3, batch=6, window=96, adversarial_patches=0, adversarial_share=0)
    train_segmenter(network, batches, Run("", Budget(steps=100)), settings)
    rng = np.random.default_rng(1)
    images, masks = map(torch.stack, zip(*(batches.draw(rng) for _ in range(30)), strict=True))
    probabilities, inside = network(images).sigmoid(), masks[:, 2::4, 2::4] > 0.5
    assert probabilities[inside].mean() > 2 * probabilities[~inside].mean()


def test_a_batch_has_clean_small_large_and_monochrome_images(batches):
    rng = np.random.default_rng(0)
    images, masks = map(torch.stack, zip(*(batches.draw(rng) for _ in range(150)), strict=True))
    sides = masks.sum((1, 2)).sqrt()
    is_monochrome = images.std(1).mean((1, 2)) < 1e-3
    for kind in (sides == 0, (sides > 0) & (sides < 20), sides > 40, is_monochrome & (sides > 0)):
        assert kind.sum() >= 8
    assert 0 <= images.min() < images.max() <= 1 + 1e-5


def test_a_garment_changes_only_the_clothes():
    rng, clothes = np.random.default_rng(0), np.zeros((96, 96), bool)
    clothes[25:80, 35:60] = True
    for _ in range(10):
        image, opacity = wear_garment(
            torch.zeros(3, 96, 96), torch.ones(3, 8, 8), clothes, np.float32([30, 5, 65, 90]), rng
        )
        assert opacity[30:42, 40:55].min() > 0.95
        assert not image[:, opacity == 0].any()
        assert opacity[~clothes].sum() < 0.1 * opacity.sum()


def test_gradients_pass_through_the_camera():
    image, rng = torch.full((3, 32, 32), 0.5, requires_grad=True), np.random.default_rng(0)
    sum(photograph(image, rng).sum() for _ in range(20)).backward()
    assert (image.grad == 20).all()


def test_an_adversarial_patch_learns_to_pass_the_segmenter(network, batches):
    adversaries = AdversarialPatches(batches.textures, 2, np.random.default_rng(0))

    def exposed():
        rng = np.random.default_rng(0)
        images, masks = map(torch.stack, zip(*(batches.draw(rng, patch) for patch in adversaries()), strict=True))
        miss_loss(logits := network(images), masks).backward()
        adversaries.step()
        return exposure(logits, masks).mean().item()

    first, *_, last = (exposed() for _ in range(15))
    assert last < 0.8 * first
    assert (adversaries() - adversaries.starts).abs().max() <= 0.4 + 1e-6


def test_the_self_attack_hides_the_patch_and_changes_nothing_else(network, pasted):
    images, masks = pasted
    evading = evade(network, images, masks, 10)
    assert exposure(network(evading), masks).mean() < 0.5 * exposure(network(images), masks).mean()
    assert not ((evading - images) * (1 - masks)).any()


def test_the_shipped_segmenter_does_not_go_by_the_edge_of_a_square(network, pasted):
    images, masks = pasted
    inside = masks[:, 2::4, 2::4] > 0
    assert network(images).sigmoid()[inside].mean() > 0.6
    for colour in ([0.5, 0.5, 0.5], [1, 1, 1], [0.8, 0.2, 0.2]):
        card = torch.lerp(images, torch.tensor(colour).view(3, 1, 1).float(), masks)
        assert network(card).sigmoid()[inside].mean() < 0.2


@pytest.mark.parametrize(
    ("boxes", "rendering", "is_garment"),
    [
        ([[150, 380, 290, 520]], MONOCHROME, False),
        ([[120, 420, 152, 452]], PRINT_LIKE, False),
        ([[110, 400, 220, 510], [250, 400, 360, 510]], PRINT_LIKE, False),
        ([[130, 200, 290, 590]], PRINT_LIKE, True),
    ],
    ids=["monochrome", "far", "side by side", "garment"],
)
def test_the_shipped_segmenter_outlines_a_patch_that_it_never_saw(portrait, boxes, rendering, is_garment):
    boxes, patch = np.float32(boxes), shipped_patches()["yolov8n-torus"]
    placement = Garment() if is_garment else Places(boxes)
    pixels, _ = wear(portrait, patch, boxes[:1], np.random.default_rng(0), rendering=rendering, placement=placement)
    [probabilities] = Segmenter(SegmenterWeights.load()).on_frames([pixels])
    found = geometry.stack(region.box for region in find_regions(probabilities, pixels.shape[:2], MaskSettings()))
    assert geometry.iou(boxes, found).max(1, initial=0).min() > 0.5


def test_a_clothes_mask_goes_to_the_person_who_wears_it(tiny, tiny_folder, tmp_path):
    photos = load_photos([tiny_folder / "photos" / f"0{seed}.png" for seed in range(3)], tiny.resize)
    x1, y1, x2, y2 = drawn.photo(1)[1].astype(int)
    mask = np.zeros((*drawn.SHAPE, 3), np.uint8)
    mask[y1 : y1 + 25, x1:x2], mask[y1 + 25 : y2 - 20, x1 + 8 : x2 - 8] = 128, 255
    write_image(tmp_path / "01.png", mask.repeat(2, 0).repeat(2, 1))
    scenes = look_at(photos, tiny)
    [clothed] = clothed_in(photos, scenes, tmp_path, victims_of(scenes, [0]))
    assert clothed.scene is scenes[1]
    assert (clothed.clothes == (mask[..., 0] == 255)).all()


def test_train_segmenter_trains_on_from_a_file(run, tiny_onnx, tiny_folder, network, tmp_path):
    start, out = tmp_path / "start.safetensors", tmp_path / "new.safetensors"
    network.to_weights().save(start)
    options = ["--start", start, "--minutes", 0.005, "--sparring", 1, "--window", 64, "--out", out]
    assert run("train-segmenter", tiny_folder / "photos" / "0*.png", *tiny_onnx, *options)[0] == 0
    pixels = drawn.photo(0)[0]
    before, after = (Segmenter(SegmenterWeights.load(path)).on_windows([pixels])[0] for path in (start, out))
    assert 0 < np.abs(before - after).mean() < 0.1
