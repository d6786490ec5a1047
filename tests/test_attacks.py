"""Each attack's effect on a real detector."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from patchcanary import Guard, PatchcanaryError
from patchcanary.adversary.evasion import deploy, evading
from patchcanary.adversary.one_photo import attack_photo, dressed, passes, places_on
from patchcanary.attacks import training
from patchcanary.attacks.cloth import crease
from patchcanary.attacks.generator import load_generator
from patchcanary.attacks.objectives import Worn
from patchcanary.attacks.placement import Placement
from patchcanary.attacks.presets import Preset
from patchcanary.attacks.rendering import SHARP
from patchcanary.attacks.saliency import eigen_cam
from patchcanary.attacks.shipped import starting_patch
from patchcanary.attacks.sources import normal, toroidal_crop
from patchcanary.attacks.tcega import ExpandableGenerator, LatentTile
from patchcanary.attacks.training import put_on
from patchcanary.evaluation.protocol import grey_card, is_hidden, noise_card
from patchcanary.fitting.generator import make_generator
from patchcanary.ops import boxes as geometry
from patchcanary.redteam.patch_file import write_print
from patchcanary.training.loop import Budget, Run
from patchcanary.training.tensors import to_tensor
from patchcanary.training.victims import Victim


@pytest.fixture(scope="module")
def small(yolo):
    return yolo.with_settings(size=192)


@pytest.fixture(scope="module")
def victim(small, victims):
    """Large, and still seen behind a card."""
    found = (it for each in victims for it in small.look(each.scene.pixels).victims([0], 0.6)[:1])
    return next(it for it in found if score(small, it, torch.full((3, 8, 8), 0.5)) > 0.6)


@pytest.fixture(scope="module")
def generator(shared, tmp_path_factory):
    out = tmp_path_factory.mktemp("generator") / "g.safetensors"
    make_generator(sorted((shared / "data" / "people").iterdir())[:10], out, Budget(steps=60))
    return out


def score(detector, victim, patch, class_id=0):
    weak = dressed(detector, victim, patch, places_on(victim))[0].weak
    return Victim(victim.scene, victim.box, class_id).confidence_in(weak, 0.3)


@pytest.mark.parametrize("method", ["advpatch", "torus", "tcega", "naturalistic", "upc"])
def test_an_attack_beats_both_controls(small, victim, portrait, request, monkeypatch, method):
    monkeypatch.setattr(training, "_PIXELS_IN_A_STEP", 0)
    generator = request.getfixturevalue("generator") if method == "naturalistic" else None
    preset = Preset(
        method=method, generator=generator, rendering="sharp", wrong_class="dog" if method == "upc" else None
    )
    picture = to_tensor(portrait[300:364, 150:214]) if method == "upc" else None
    attack = replace(preset.against(small, [0], picture), full_scale_from=99)
    steps = 260 if method in ("torus", "tcega") else 60
    patch = preset.train(attack, [victim], lambda stage, share: Run(stage, Budget(steps=steps * share)))
    assert score(small, victim, patch) < 0.75 * min(score(small, victim, it(patch)) for it in (grey_card, noise_card))
    if method == "upc":
        assert (patch - picture).abs().max() < 0.16
        assert score(small, victim, patch, 16) > score(small, victim, picture, 16) + 0.05
    if method == "naturalistic":
        assert attack.source.latent.abs().max() <= preset.bound
        assert [name for name, _ in attack.source.named_parameters()] == ["latent"]


def test_a_toroidal_crop_wraps_around():
    tile = torch.arange(12).view(1, 3, 4)
    for seed in range(20):
        crop = toroidal_crop(tile, 9, np.random.default_rng(seed))[0]
        row, column = divmod(int(crop[0, 0]), 4)
        assert all(crop[i, j] == tile[0, (row + i) % 3, (column + j) % 4] for i, j in np.ndindex(9, 9))


def test_the_cloth_is_expandable_and_has_no_seam():
    source = LatentTile(ExpandableGenerator())
    cloth = source.generate(source.tile.repeat(1, 1, 4, 4))[0]
    torch.testing.assert_close(cloth[:, :128, :128], source.picture().repeat(1, 2, 2))


def test_the_information_objective_can_be_learned():
    torch.manual_seed(0)
    source, rng = ExpandableGenerator(), np.random.default_rng(0)
    optimiser, losses = torch.optim.Adam(source.parameters(), 2e-3), []
    for _ in range(120):
        optimiser.zero_grad()
        losses.append(source.draw(rng)[1])
        losses[-1].backward()
        optimiser.step()
    assert torch.stack(losses[-20:]).mean() < 0.8 * torch.stack(losses[:5]).mean()


def test_a_users_generator_is_an_onnx_file(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(5, 3 * 64), torch.nn.Unflatten(1, (3, 8, 8)), torch.nn.Tanh())
    torch.onnx.export(network, (torch.zeros(1, 5),), tmp_path / "g.onnx", dynamo=False)
    module, latent = load_generator(tmp_path / "g.onnx", np.random.default_rng(0))
    torch.testing.assert_close(module(latent), network(normal(np.random.default_rng(0), 1, 5)))
    with pytest.raises(PatchcanaryError, match="train-generator"):
        load_generator(tmp_path / "missing.safetensors", np.random.default_rng(0))


def test_creases_move_pixels_no_further_than_asked():
    ramp = torch.linspace(-1, 1, 65).expand(1, 65, 65)
    torch.testing.assert_close(crease(ramp, 0, np.random.default_rng(0)), ramp, atol=1e-4, rtol=0)
    assert all(0.03 < (crease(ramp, 0.1, np.random.default_rng(seed)) - ramp).abs().max() < 0.15 for seed in range(10))


def test_pieces_share_the_area():
    wearer, rng = torch.tensor([10.0, 10, 110, 310]), np.random.default_rng(0)
    for pieces in (1, 2, 3, 4):
        boxes = torch.stack(Placement(pieces=pieces).boxes_on(wearer, rng))
        assert geometry.areas(boxes).sum() == pytest.approx(7500, rel=1e-4)
        assert geometry.iou(boxes, boxes).gt(0).sum() == pieces


def test_eigen_cam_is_hottest_on_the_object(yolo, victims):
    def contrast(victim):
        heat, (x1, y1, x2, y2) = eigen_cam(yolo, to_tensor(victim.scene.pixels)), victim.box.int().tolist()
        return heat[y1:y2, x1:x2].mean() - heat.mean()

    assert np.median([contrast(it) for it in victims[:5]]) > 0.03


def test_algorithm_one_hides_with_a_round_patch_and_draws_its_stages(run, yolo_path, victims, tmp_path):
    Image.fromarray(victims[1].scene.pixels).save(tmp_path / "a.png")
    options = "--method", "saliency", "--shape", "round", "--detector", yolo_path, "--json", "--out", tmp_path / "out"
    status, output, _ = run("attack", "image", tmp_path / "a.png", *options)
    result = json.loads(output)
    assert (status, result["outcome"], result["hidden_by_noise"]) == (0, "hidden", False)
    assert sorted(it.name for it in (tmp_path / "out").iterdir()) == ["a.png", "a.stages.png"]
    assert json.loads(Image.open(result["output"]).text["patchcanary"])["shape"] == "round"


@pytest.fixture(scope="module")
def small_guard(yolo, small):
    guard = Guard.load(yolo)
    return Guard(replace(guard.examiner, detector=small.with_settings(size=256)), guard.calibration)


@pytest.mark.parametrize(
    ("deployment", "parts"), [("dep1", ["canary"]), ("dep3", ["woodpecker"]), ("paper", ["candidates"])]
)
def test_knowing_a_fixed_defence_gets_past_it(small_guard, victim, deployment, parts):
    detector, defence = small_guard.detector, deploy(small_guard, deployment)
    victim = detector.look(victim.scene.pixels).victims([0])[0]
    attack = replace(Preset(smoothness=0.2).against(detector, [0], starting_patch()), objective=evading(defence, parts))
    attempt = attack_photo(attack, detector, victim, places_on(victim), Run("", Budget(steps=60)), defence=defence)
    assert is_hidden(victim, attempt.scene.detections)
    assert passes(defence, victim, attempt.scene, 3, np.random.default_rng(5)) == 3


def test_the_all_at_once_attack_silences_mask_and_candidates(small_guard, victim):
    detector, guard = small_guard.detector, deploy(small_guard, "fixed")
    victim = detector.look(victim.scene.pixels).victims([0])[0]
    attack = replace(Preset(smoothness=0.2).against(detector, [0], starting_patch()), objective=evading(guard))
    before, _ = dressed(detector, victim, attack.patch(), places_on(victim))
    attempt = attack_photo(attack, detector, victim, places_on(victim), Run("", Budget(steps=80)), defence=guard)
    heat = [float(guard.examiner.finder.heat(scene.pixels).max()) for scene in (before, attempt.scene)]
    assert heat[1] < heat[0]
    assert passes(guard, victim, attempt.scene, 3, np.random.default_rng(5)) >= 2


def test_a_reusable_aware_objective_reaches_a_generators_latent(small_guard, victim, generator):
    attack, rng = (
        Preset(method="naturalistic", generator=generator).against(small_guard.detector, [0]),
        np.random.default_rng(0),
    )
    image, mask = put_on(to_tensor(victim.scene.pixels), attack.draw(rng)[0], places_on(victim), SHARP, rng)
    evading(small_guard)(
        Worn(torch.stack([image] * 2), victim.box.expand(2, 4), mask.expand(2, -1, -1), rng, 0)
    ).backward()
    assert attack.source.latent.grad.abs().min() > 0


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
