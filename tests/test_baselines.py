"""Each rival's effect."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from patchcanary import Detections
from patchcanary.attacks.applier import trials
from patchcanary.attacks.objectives import Worn
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.baselines.consistency import LENGTH, DetectorGuard, Predictor, train_classifier, train_predictor
from patchcanary.baselines.filters import Jpeg, Lgs, ObjectSeeker, Sac, TrueMask, Udf, grey_frame, smooth_gradients
from patchcanary.baselines.nutnet import NutNet
from patchcanary.baselines.paper import PaperRule, outside_bank
from patchcanary.bench.defences.frame_training import train_frame
from patchcanary.gradients.loop import Budget, Run
from patchcanary.gradients.tensors import to_tensor
from patchcanary.media.images import read_picture
from patchcanary.media.labels import read_tracks
from patchcanary.ops.pixels import paste
from patchcanary.probes import Canary
from patchcanary.protocol.trials import is_on, victims_in
from patchcanary.repair.fillers import Inpainting
from patchcanary.repair.regions import Region

RNG = np.random.default_rng(0)


def caught_by(defence, attacks):
    verdicts = ((victim, defence.judge(trial.scene, RNG)) for victim, trial in attacks)
    return sum(any(is_on(victim, finding.box) for finding in verdict.findings) for victim, verdict in verdicts)


@pytest.fixture(scope="module")
def tiny_victims(tiny, tiny_hidden):
    return [victim for clean, _, _ in tiny_hidden[:6] for victim in victims_in(tiny.look(clean), [0])[:1]]


def test_lgs_darkens_busy_blocks_to_the_very_border_and_leaves_calm_ones():
    image = torch.full((3, 64, 64), 0.6)
    image[:, 40:, 40:] = torch.rand(1, 24, 24, generator=torch.Generator().manual_seed(0))
    smoothed = smooth_gradients(image)
    assert torch.allclose(smoothed[:, :25], image[:, :25], atol=1e-4)
    assert smoothed[:, 56:, 56:].mean() < 0.5 * image[:, 56:, 56:].mean()


@pytest.mark.parametrize(("name", "least", "tried"), [("lgs", 2, 16), ("sac", 6, 8), ("true mask", 7, 8)])
def test_a_filter_brings_victims_back(yolo, yolo_guard, hidden, name, least, tried):
    def made(trial):
        return {
            "lgs": Lgs(yolo, [0]),
            "sac": Sac(yolo, [0], yolo_guard.examiner.segmenter),
            "true mask": TrueMask(yolo, [0], Inpainting(), trial.mask),
        }[name]

    assert sum(caught_by(made(trial), [(victim, trial)]) for victim, trial in hidden[:tried]) >= least


def test_nutnet_brings_victims_back_and_leaves_clean_photos_alone(yolo, hidden):
    nutnet = NutNet(yolo, [0])
    assert caught_by(nutnet, hidden[:8]) >= 6
    assert sum(nutnet.judge(victim.scene, RNG).attacked for victim, _ in hidden[:8]) <= 1


@pytest.mark.parametrize("shape", [(600, 512), (330, 512)])
def test_nutnet_greys_out_a_patch_that_it_never_saw_and_little_else(tiny, portrait, shape):
    detector, box = tiny.with_settings(size=640), np.float32([280, 130, 440, 290])
    scene = detector.look(paste(portrait[: shape[0], : shape[1]], shipped_patches()["yolov8n-torus"], box))
    nutnet, patch = NutNet(detector, [0]), Region.filling(scene.from_source(box)).mask(scene.shape)
    mask = nutnet.mask(scene)
    assert (mask[patch].mean() > 0.7, mask[~patch].mean() < 0.2) == (True, True)

    def loss(pixels):
        worn = Worn(to_tensor(pixels)[None], torch.zeros(1, 4), torch.tensor(patch)[None].float(), RNG, 0)
        return float(nutnet.evasion_loss(worn))

    assert loss(scene.pixels) > 0.5 > 0.1 > loss(np.full_like(scene.pixels, 128))


def test_udf_gives_the_pictures_own_boxes_with_gradients_and_without(tiny, tiny_victims):
    udf, victim = Udf(tiny, [0], grey_frame(tiny)), tiny_victims[0]
    with_gradients = tiny.select(udf.predict(to_tensor(victim.scene.pixels))[0])
    scores = [victim.confidence_in(found, 0.6) for found in (udf.detect_again(victim.scene), with_gradients)]
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
    assert scores[0] > 0.9
    larger = Udf(tiny, [0], grey_frame(tiny.with_settings(size=2 * tiny.size)))
    assert victim.confidence_in(larger.detect_again(victim.scene), 0.6) == pytest.approx(scores[0], abs=0.1)


def test_the_jpeg_control_keeps_clean_victims_and_does_not_undo_a_robust_patch(yolo, hidden):
    jpeg = Jpeg(yolo, [0])
    assert sum(victim.confidence_in(jpeg.detect_again(victim.scene), 0.5) > 0 for victim, _ in hidden[:6]) == 6
    assert caught_by(jpeg, hidden[:6]) <= 2


def test_the_authors_probes_work_by_the_papers_rule(yolo, shared, hidden):
    zebra, woodpecker = (read_picture(path) for path in sorted((shared / "data" / "paper_probes").iterdir()))
    assert caught_by(PaperRule(yolo, [0], outside_bank([Canary("zebra", zebra)], [woodpecker])), hidden[:5]) >= 3


def test_a_trained_frame_shields_better_than_a_grey_one(tiny, tiny_victims, tiny_patch):
    def score(frame, victim):
        attacked = to_tensor(trials(tiny, [victim]).of(tiny_patch).pixels)
        return float(Udf(tiny, [0], frame).predict(attacked).scores[..., 0].max().logit(1e-6))

    # The tiny detector sees only so far, so the frame reaches only someone who stands near it.
    victim = min(tiny_victims, key=lambda person: person.box[0])
    frame = train_frame(tiny, [0], [victim], [tiny_patch], Run("", Budget(steps=40)))
    assert score(frame, victim) > score(grey_frame(tiny), victim) + 0.5


def test_objectseeker_finds_the_victim_and_certifies_only_what_masks_cover(tiny, tiny_victims):
    seeker, victim = ObjectSeeker(tiny, [0], lines=8), tiny_victims[0]
    blind = replace(victim.scene, detections=Detections.none(tiny.class_names))
    assert victim.confidence_in(seeker.judge(blind, RNG).detections, 0.5) > 0.6
    assert not seeker.judge(victim.scene, RNG).attacked
    assert seeker.certify(victim, overlap=0.3)["far"]
    assert not seeker.certify(victim, share=0.3, overlap=0.3)["over"]
    assert "far" not in seeker.certify(replace(victim, box=np.float32([0, 0, *victim.scene.shape[::-1]])))


def test_detectorguards_predictor_sees_only_its_own_neighbourhood(portrait):
    predictor, changed = Predictor(pretrained=False), portrait[:416, :416].copy()
    changed[200:208, 200:208] = 255
    moved = (predictor.features(changed) - predictor.features(portrait[:416, :416])).abs().amax(-1) > 1e-6
    assert 0 < moved.sum() <= 8 * 8


def test_detectorguard_alarms_on_objectness_that_nothing_explains(tiny, tiny_hidden):
    scenes = [tiny.look(clean) for clean, _, _ in tiny_hidden[:14]]
    guard = DetectorGuard(train_predictor(scenes[:7], scenes[7:10], [0], Run("", Budget(steps=100))), [0])
    explained = [guard.judge(scene, RNG) for scene in scenes[10:]]
    blind = [guard.judge(replace(scene, detections=Detections.none()), RNG) for scene in scenes[10:]]
    assert all(verdict.attacked for verdict in blind)
    assert sum(one.score > other.score + 0.05 for one, other in zip(blind, explained, strict=True)) >= 3


def test_percepguard_doubts_a_pedestrian_who_is_called_a_car(shared):
    tracks = [track for track in read_tracks(shared / "data" / "kitti_tracks") if len(track.boxes) >= LENGTH]
    classifier = train_classifier([track for track in tracks if track.video != "0016"], Run("", Budget(steps=300)))
    walkers = [track for track in tracks if (track.video, track.label) == ("0016", "person")]

    def alarms(track, label):
        return classifier.doubt(track.boxes[:LENGTH], label) > 0.5

    assert np.mean([alarms(track, "car") for track in walkers]) >= 0.9
    assert np.mean([alarms(track, "person") for track in walkers]) <= 0.2
