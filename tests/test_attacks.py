"""Each way to wear a patch, and each attack's effect on the tiny detector."""

from dataclasses import replace

import numpy as np
import pytest
import tiny as drawn
import torch
from PIL import Image
from torchvision.ops import masks_to_boxes

from patchcanary import Guard, PatchcanaryError
from patchcanary.attacks.adaptive import evasion
from patchcanary.attacks.applier import trials, wear
from patchcanary.attacks.aware import deploy, evading
from patchcanary.attacks.objectives import Worn, hide
from patchcanary.attacks.patch_files import shipped_patches, write_print
from patchcanary.attacks.per_photo import attack_photo, eigen_cam, passes, places_on
from patchcanary.attacks.reusable import training
from patchcanary.attacks.reusable.sources import ExpandableGenerator, LatentTile, load_generator, make_generator
from patchcanary.attacks.reusable.training import Preset, train_patch
from patchcanary.attacks.wearing import CENTRED, MONOCHROME, OFF_CENTRE, RENDERINGS, SHARP, Garment, Placement, crease
from patchcanary.core.detections import log_odds
from patchcanary.gradients.loop import Budget, Run
from patchcanary.gradients.tensors import normal, to_pixels, to_tensor, toroidal_crop
from patchcanary.guard.repainting import FILTERS, PAINTS, Repainting
from patchcanary.guard.settings import GuardSettings
from patchcanary.guard.suspects import Suspect
from patchcanary.guard.windows import own_scale_window
from patchcanary.ops import boxes as geometry
from patchcanary.probes import Bank, Canary, canary_framing, woodpecker_framing
from patchcanary.protocol.trials import grey_card, noise_card, victims_of

WEARER = np.float32([[40, 10, 100, 160]])


def seeded(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def people(tiny):
    return victims_of(tiny.look_at_all([drawn.photo(seed)[0] for seed in range(24)]), [0])


@pytest.fixture(scope="module")
def guard(tiny):
    """With a striped canary that the tiny detector takes for a zebra, and a plain woodpecker."""
    stripes = np.full((72, 72, 4), 170, np.uint8)
    stripes[..., :3] = 255 * (np.arange(72) // 8 % 2)[:, None]
    bank = Bank(
        [Canary("zebra", stripes)], [np.full((52, 52, 4), 150, np.uint8)], canary_framing(), woodpecker_framing()
    )
    plain = Guard.load(tiny)
    return Guard(replace(plain.examiner, bank=bank), plain.calibration)


def gain_over_controls(detector, victims, patch, **how):
    """How much more it lowers the victims' scores than a card or noise, in log-odds: the tiny detector's are near 1."""

    def mean_odds(picture):
        scenes = (trials(detector, [victim], **how).of(picture).scene for victim in victims)
        scores = [victim.confidence_in(scene.weak, 0.3) for victim, scene in zip(victims, scenes, strict=True)]
        return log_odds(np.clip(scores, 1e-3, 1)).mean()

    return min(mean_odds(grey_card(patch)), mean_odds(noise_card(patch))) - mean_odds(patch)


def trained(preset, detector, victims, steps, start=None):
    attack = preset.against(detector, [0], start)
    return preset.train(attack, victims, lambda stage, share: Run(stage, Budget(steps=steps * share)))


def test_a_patch_counts_only_where_a_grey_card_does_not_hide(tiny, tiny_patch, people):
    def outcomes(patch, placement=CENTRED):
        return [trials(tiny, [victim], placement=placement).of(patch).outcome(victim) for victim in people]

    assert outcomes(tiny_patch).count("hidden") >= 9
    assert "hidden" not in outcomes(grey_card(tiny_patch))
    assert set(outcomes(tiny_patch, Placement(area=(4, 4)))) == {"occluded"}


@pytest.mark.parametrize("rendering", RENDERINGS)
@pytest.mark.parametrize("placement", [CENTRED, OFF_CENTRE, Garment()])
def test_a_control_covers_the_same_pixels_as_its_patch(tiny, tiny_patch, people, rendering, placement):
    tried = trials(tiny, people[:1], 3, rendering=RENDERINGS[rendering], placement=placement)
    trial = tried.of(tiny_patch)
    assert trial.mask.any()
    assert np.array_equal(trial.mask, trial.control.mask)
    assert tried.of(noise_card(tiny_patch)).control is trial.control


def test_a_patch_is_drawn_at_the_resolution_of_the_source(tiny, tiny_patch):
    photo = drawn.photo(0)[0].repeat(3, 0).repeat(3, 1)
    [victim] = victims_of([tiny.look(photo)], [0])
    trial = trials(tiny, [victim]).of(tiny_patch)
    assert trial.pixels.shape == photo.shape
    assert trial.mask.sum() == pytest.approx(9 * geometry.areas(victim.box) / 4, rel=0.05)


def test_a_garment_repeats_over_the_clothes_under_their_shading():
    photo, clothes = np.full((170, 140, 3), 200, np.uint8), np.zeros((170, 140), bool)
    photo[:, 70:], clothes[30:150, 45:95] = 60, True
    patch = seeded().integers(60, 180, (10, 10, 3), np.uint8)
    worn, mask = wear(photo, patch, WEARER, seeded(), placement=Garment(clothes))
    assert np.array_equal(mask, clothes)
    assert np.array_equal(worn[~clothes], photo[~clothes])
    np.testing.assert_allclose(worn[40:90, 48:60].astype(int), worn[90:140, 48:60], atol=2)
    assert worn[40:140, 48:60].mean() > 1.3 * worn[40:140, 80:92].mean()


def test_a_guessed_garment_leaves_the_head():
    _, mask = wear(
        np.zeros((170, 140, 3), np.uint8), np.ones((8, 8, 3), np.uint8), WEARER, seeded(), placement=Garment()
    )
    assert not mask[:30].any()
    assert 0.4 < mask.sum() / geometry.areas(WEARER[0]) < 0.6


def test_monochrome_is_grey_darker_and_noisy():
    night = MONOCHROME.finish(np.full((64, 64, 3), (200, 100, 50), np.uint8), seeded())
    assert np.ptp(night, axis=2).max() <= 1
    assert night.mean() == pytest.approx(0.8 * 124, abs=2)
    assert night.std() > 1


def test_pieces_share_the_area():
    for pieces in (1, 2, 3, 4):
        boxes = np.stack(Placement(pieces=pieces).boxes_on(np.float32([10, 10, 110, 310]), seeded()))
        assert geometry.areas(boxes).sum() == pytest.approx(7500, rel=1e-4)
        assert (geometry.iou(boxes, boxes) > 0).sum() == pieces


@pytest.mark.parametrize("method", ["advpatch", "garment", "camouflage", "upc"])
def test_an_attack_beats_both_controls_on_people_that_it_never_saw(tiny, people, method):
    preset = Preset(method=method, rendering="sharp", size=32, smoothness=0)
    picture = drawn.background(seeded(), (32, 32)) if method == "upc" else None
    patch = trained(preset, tiny, people[8:], 60, picture)
    assert gain_over_controls(tiny, people[:8], patch, placement=preset.wearing(CENTRED)) > 0.5
    if method == "upc":
        assert np.abs(patch.astype(int) - picture).max() < 0.16 * 255
    if method == "camouflage":
        assert len(np.unique(patch.reshape(-1, 3), axis=0)) <= 4


@pytest.mark.parametrize(("method", "steps"), [("torus", 400), ("tcega", 100)])
def test_a_tile_beats_both_controls(tiny, people, monkeypatch, method, steps):
    monkeypatch.setattr(training, "_MOST_IN_A_STEP", 2)
    preset = Preset(method=method, rendering="sharp", size=16, smoothness=0)
    assert gain_over_controls(tiny, people[:1], trained(preset, tiny, people[:1], steps)) > 0.5


def test_a_naturalistic_patch_moves_only_its_latent_and_beats_both_controls(
    shared, yolo, victims, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "_MOST_IN_A_STEP", 2)
    make_generator(sorted((shared / "data" / "people").iterdir())[:10], tmp_path / "g.safetensors", Budget(steps=40))
    small = yolo.with_settings(size=192)
    wearers = victims_of([small.look(victims[1].scene.pixels)], [0])
    attack = Preset(method="naturalistic", generator=tmp_path / "g.safetensors", rendering="sharp").against(small, [0])
    assert gain_over_controls(small, wearers, train_patch(attack, wearers, Run("", Budget(steps=40)))) > 0.5
    assert [name for name, _ in attack.source.named_parameters()] == ["latent"]
    assert attack.source.latent.abs().max() <= 4


def test_a_decoy_shows_small_people_on_its_wearer(yolo, victims):
    def with_small_people(patch):
        count = 0
        for victim in victims[:6]:
            boxes = trials(yolo, [victim]).of(patch).scene.detections.only([0]).boxes
            count += (geometry.ioa(boxes, CENTRED.box_on(victim.box, seeded())[None]) > 0.9).any()
        return count

    preset = Preset(method="decoy", size=80)
    attack = replace(preset.against(yolo, [0], shipped_patches()["yolov8n-decoy"]), full_scale_from=0)
    patch = train_patch(attack, victims[6:], Run("", Budget(steps=20)))
    assert with_small_people(patch) >= 4 > with_small_people(grey_card(patch))


def test_training_shows_victims_at_the_heights_and_in_the_rendering_asked_for(tiny, people):
    preset, heights = Preset(heights=(40, 80), rendering="monochrome"), []
    attack = preset.against(tiny, [0])

    def objective(worn):
        heights.extend(geometry.sizes(worn.victims)[:, 1].tolist())
        assert torch.equal(worn.images[:, 0], worn.images[:, 2])
        return worn.images.mean()

    preset.train(replace(attack, objective=objective), people, lambda stage, share: Run(stage, Budget(steps=20)))
    assert 34 < min(heights) < 45
    assert 65 < max(heights) < 90


def test_training_shows_the_patch_at_the_area_and_rotation_asked_for(tiny, people):
    attack, areas, fills = Preset(area=0.1, rotation=45, perspective=0).against(tiny, [0]), [], []

    def objective(worn):
        covered = worn.masks.sum((1, 2))
        areas.extend((covered / geometry.areas(worn.victims)).tolist())
        fills.extend((covered / geometry.areas(masks_to_boxes(worn.masks > 0.5))).tolist())
        return worn.images.mean()

    train_patch(replace(attack, objective=objective), people, Run("", Budget(steps=5)))
    assert (min(areas), max(areas)) == pytest.approx((0.088, 0.12), abs=0.006)
    assert min(fills) < 0.65  # A square that is turned by 45 degrees fills half of its box.


def test_a_toroidal_crop_wraps_around():
    tile = torch.arange(12).view(1, 3, 4)
    for seed in range(20):
        crop = toroidal_crop(tile, (9, 7), seeded(seed))[0]
        row, column = divmod(int(crop[0, 0]), 4)
        assert all(crop[i, j] == tile[0, (row + i) % 3, (column + j) % 4] for i, j in np.ndindex(9, 7))


def test_the_cloth_is_expandable_and_has_no_seam():
    source = LatentTile(ExpandableGenerator())
    cloth = source.generate(source.tile.repeat(1, 1, 4, 4))[0]
    torch.testing.assert_close(cloth[:, :128, :128], source.picture().repeat(1, 2, 2))


def test_a_users_generator_is_an_onnx_file(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(5, 3 * 64), torch.nn.Unflatten(1, (3, 8, 8)), torch.nn.Tanh())
    torch.onnx.export(network, (torch.zeros(1, 5),), tmp_path / "g.onnx", dynamo=False)
    module, latent = load_generator(tmp_path / "g.onnx", seeded())
    torch.testing.assert_close(module(latent), network(normal(seeded(), 1, 5)))
    with pytest.raises(PatchcanaryError, match="train-generator"):
        load_generator(tmp_path / "missing.safetensors", seeded())


def test_creases_move_pixels_no_further_than_asked():
    ramp = torch.linspace(-1, 1, 65).expand(1, 65, 65)
    torch.testing.assert_close(crease(ramp, 0, seeded()), ramp, atol=1e-4, rtol=0)
    assert all(0.03 < (crease(ramp, 0.1, seeded(seed)) - ramp).abs().max() < 0.15 for seed in range(10))


def test_eigen_cam_is_highest_on_the_object(yolo, victims):
    def contrast(victim):
        saliency, (x1, y1, x2, y2) = eigen_cam(yolo, victim.scene.pixels), victim.box.astype(int)
        return saliency[y1:y2, x1:x2].mean() - saliency.mean()

    assert np.median([contrast(victim) for victim in victims[:5]]) > 0.1


@pytest.mark.parametrize("way", FILTERS + PAINTS)
def test_the_attacker_sees_what_a_repainting_shows_and_gets_a_gradient_through_all_but_plain_paint(tiny, people, way):
    victim, settings = people[0], GuardSettings()
    window = own_scale_window(victim.box, victim.scene.shape, tiny, settings, seeded())
    repainting = Repainting.draw(
        way, Suspect.at(victim.box, settings.suspects), window, victim.scene.cut(window), settings.looks, seeded()
    )
    image = to_tensor(victim.scene.pixels).requires_grad_()
    view = evasion.repainted(image, victim.box, window, repainting)
    assert np.abs(to_pixels(view.image).astype(int) - repainting.apply(victim.scene.cut(window))).mean() < 2
    view.image[:, torch.from_numpy(repainting.area)].sum().backward()
    x, y = geometry.centres(victim.box).astype(int)
    assert image.grad[:, y, x].sign().tolist() == [0 if way == "dark" else 1] * 3


@pytest.mark.parametrize("part", ["canary", "woodpecker", "candidates", "segmenter", "looks"])
def test_each_part_of_the_guard_steers_the_patch(guard, tiny_patch, people, part):
    def gradient(parts):
        patch, victim = to_tensor(tiny_patch).requires_grad_(), people[0]
        image, mask = CENTRED.draw(to_tensor(victim.scene.pixels), patch, victim.box, SHARP, seeded())
        evading(guard, parts)(Worn(image[None], torch.tensor(victim.box)[None], mask[None], seeded(), 0)).backward()
        return patch.grad

    assert (gradient([part]) - gradient([])).abs().sum() > 1e-4


@pytest.mark.parametrize("deployment", ["dep1", "dep3", "paper"])
def test_knowing_the_papers_rule_gets_past_it(guard, tiny, tiny_patch, people, deployment):
    defence = deploy(guard, deployment)
    for victim in people[:2]:
        attack = replace(Preset(smoothness=0.2).against(tiny, [0], tiny_patch), objective=evading(defence))
        attempt = attack_photo(attack, tiny, victim, places_on(victim), Run("", Budget(steps=120)), defence=defence)
        assert attempt.trial.outcome(victim) == "hidden"
        assert passes(defence, victim, attempt.trial.scene, 4, seeded(5)).no_box == 4


def test_knowing_the_guard_lowers_its_score(guard, tiny, tiny_patch, people):
    victim, scores = people[0], []
    for objective in (hide(tiny, [0]), evading(guard)):
        attack = replace(Preset(smoothness=0.2).against(tiny, [0], tiny_patch), objective=objective)
        # No score is under 0, so the attack takes all of its steps.
        trial = attack_photo(attack, tiny, victim, places_on(victim), Run("", Budget(steps=25)), under=0).trial
        assert trial.outcome(victim) == "hidden"
        scores.append(np.mean([guard.judge(trial.scene, seeded(draw)).score for draw in range(6)]))
    assert scores[1] < 0.75 * scores[0]


def test_a_patch_that_does_not_know_the_guard_leaves_an_alarm_or_a_box(guard, tiny, tiny_patch, people):
    scenes = ((victim, trials(tiny, [victim]).of(tiny_patch).scene) for victim in people[:6])
    assert sum(passes(guard, victim, scene, 1, seeded()).no_box for victim, scene in scenes) <= 1


def test_a_print_has_its_size_in_centimetres(tmp_path):
    Image.new("RGBA", (20, 10), (0, 0, 0, 0)).save(tmp_path / "p.png")
    write_print(tmp_path / "p.png", tmp_path / "print.png", 30, tiles=2)
    page = Image.open(tmp_path / "print.png")
    assert [length / page.info["dpi"][0] * 2.54 for length in page.size] == pytest.approx([30, 15], abs=0.02)
    assert page.getpixel((5, 5)) == (255, 255, 255)
    write_print(tmp_path / "p.png", tmp_path / "print.pdf", 25.4)
    assert b"/MediaBox [ 0 0 720" in (tmp_path / "print.pdf").read_bytes()
    for out, centimetres in (("print.pdf", 30), ("other.pdf", 5000), ("other.pdf", float("nan"))):
        with pytest.raises(PatchcanaryError):
            write_print(tmp_path / "p.png", tmp_path / out, centimetres)
