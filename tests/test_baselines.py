"""Each rival's effect."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from patchcanary import Detections, Scene
from patchcanary.baselines.detectorguard import DetectorGuard, Predictor, train_predictor
from patchcanary.baselines.filters import Jpeg, Lgs, Sac, TrueMask, smooth_gradients
from patchcanary.baselines.objectseeker import ObjectSeeker
from patchcanary.baselines.paper import PaperRule, outside_bank
from patchcanary.baselines.percepguard import LENGTH, PercepGuard, train_classifier
from patchcanary.baselines.udf import Udf, grey_frame, train_frame
from patchcanary.evaluation.protocol import is_on
from patchcanary.media.images import read_picture
from patchcanary.media.kitti import CLASSES, read_tracks
from patchcanary.probes.bank import Canary
from patchcanary.repair.fillers import Inpainting
from patchcanary.training.loop import Budget, Run
from patchcanary.training.tensors import to_tensor

RNG = np.random.default_rng(0)


def caught_by(defence, trials):
    return sum(any(is_on(it.victim, found.box) for found in defence.judge(it.scene, RNG).findings) for it in trials)


def test_lgs_darkens_busy_blocks_to_the_very_border_and_leaves_calm_ones():
    image = torch.full((3, 64, 64), 0.6)
    image[:, 40:, 40:] = torch.rand(1, 24, 24, generator=torch.Generator().manual_seed(0))
    smoothed = smooth_gradients(image)
    assert torch.allclose(smoothed[:, :25], image[:, :25], atol=1e-4)
    assert smoothed[:, 56:, 56:].mean() < 0.5 * image[:, 56:, 56:].mean()


@pytest.mark.parametrize(("name", "least"), [("lgs", 2), ("sac", 4), ("true mask", 6)])
def test_a_filter_brings_victims_back(yolo, yolo_guard, hidden, name, least):
    def made(trial):
        return {
            "lgs": Lgs(yolo, [0]),
            "sac": Sac(yolo, [0], yolo_guard.examiner.finder),
            "true mask": TrueMask(yolo, [0], Inpainting(), trial.mask.numpy()),
        }[name]

    assert sum(caught_by(made(it), [it]) for it in hidden[:8]) >= least


def test_the_jpeg_control_keeps_clean_victims_and_does_not_undo_a_robust_patch(yolo, hidden):
    jpeg = Jpeg(yolo, [0])
    assert sum(it.victim.confidence_in(jpeg.detect_again(it.victim.scene), 0.5) > 0 for it in hidden[:6]) >= 4
    assert caught_by(jpeg, hidden[:6]) <= 3


def test_the_authors_probes_work_by_the_papers_rule(yolo, shared, hidden):
    zebra, woodpecker = (read_picture(path) for path in sorted((shared / "data" / "paper_probes").iterdir()))
    assert caught_by(PaperRule(yolo, [0], outside_bank([Canary("zebra", zebra)], [woodpecker])), hidden[:5]) >= 3


def test_a_trained_frame_shields_better_than_a_grey_one(yolo, hidden, patch):
    yolo = yolo.with_settings(size=416)
    trial = min(
        hidden[:6],
        key=lambda it: float(Udf(yolo, [0], grey_frame(yolo)).predict(to_tensor(it.scene.pixels)).scores[..., 0].max()),
    )
    frame = train_frame(yolo, [0], [trial.victim], [patch], Run("", Budget(steps=19)))
    grey, trained = (
        Udf(yolo, [0], it).predict(to_tensor(trial.scene.pixels)).scores[..., 0].max()
        for it in (grey_frame(yolo), frame)
    )
    assert trained > grey + 0.05


def test_objectseeker_finds_the_victim_and_certifies_only_what_masks_cover(yolo, hidden, portrait):
    small = yolo.with_settings(size=256)
    seeker = ObjectSeeker(small, [0], lines=3)
    scene = small.look(np.pad(portrait, ((0, 0), (0, 600), (0, 0))))
    [victim] = scene.victims([0])
    blind = replace(scene, detections=Detections.none(small.class_names))
    assert victim.confidence_in(seeker.judge(replace(blind, source_shape=scene.shape), RNG).detections, 0.5) > 0.6
    assert not seeker.judge(scene, RNG).attacked
    assert seeker.certify(victim, overlap=0.3)["far"]
    assert not seeker.certify(victim, share=0.3, overlap=0.3)["over"]
    assert "far" not in seeker.certify(replace(victim, box=torch.tensor([0.0, 0, *scene.shape[::-1]])))


def test_detectorguards_predictor_sees_only_its_own_neighbourhood(portrait):
    predictor, changed = Predictor(pretrained=False), portrait[:416, :416].copy()
    changed[200:208, 200:208] = 255
    moved = (predictor.features(changed) - predictor.features(portrait[:416, :416])).abs().amax(-1) > 1e-6
    assert 0 < moved.sum() <= 8 * 8


def test_detectorguard_alarms_on_objectness_that_nothing_explains(victims):
    scenes = [victim.scene for victim in victims]
    guard = DetectorGuard(train_predictor(scenes[:25], scenes[25:35], [0], Run("", Budget(steps=300))), [0])
    explained = [guard.judge(scene, RNG) for scene in scenes[35:47]]
    blind = [guard.judge(replace(scene, detections=Detections.none()), RNG) for scene in scenes[35:47]]
    assert sum(it.attacked for it in blind) >= 10
    assert sum(one.score > other.score + 0.05 for one, other in zip(blind, explained, strict=True)) >= 7


def test_percepguard_doubts_a_pedestrian_who_is_called_a_car(shared):
    tracks = [it for it in read_tracks(shared / "data" / "kitti_tracks") if len(it.boxes) >= LENGTH]
    classifier = train_classifier([it for it in tracks if it.video != "0016"], Run("", Budget(steps=300)))
    walkers, pixels = (
        [it for it in tracks if (it.video, it.label) == ("0016", "person")],
        np.zeros((100, 100, 3), np.uint8),
    )

    def alarms(track, label):
        guard, class_ids = PercepGuard(classifier), torch.tensor([CLASSES.index(label)])
        found = (Detections.of(100 * box[None], torch.ones(1), class_ids, CLASSES) for box in track.boxes[:LENGTH])
        return [guard.judge(Scene(pixels, it, it, (100, 100)), RNG).attacked for it in found][-1]

    assert np.mean([alarms(it, "car") for it in walkers]) >= 0.8
    assert np.mean([alarms(it, "person") for it in walkers]) <= 0.4
