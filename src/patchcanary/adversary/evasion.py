"""Objectives that hide the victim from a defence too. The attacker has its files, and averages over its draws."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.objectives import Objective, Worn, visibility
from patchcanary.baselines.paper import PaperRule, deployed
from patchcanary.baselines.udf import Udf
from patchcanary.core.defence import Defence
from patchcanary.core.detections import Predictions
from patchcanary.core.errors import PatchcanaryError
from patchcanary.guard.checks import repair_window
from patchcanary.guard.closeup import close_window
from patchcanary.guard.evidence import CANARY, REPAIR, WOODPECKER
from patchcanary.guard.examiner import Examiner
from patchcanary.guard.guard import Guard
from patchcanary.guard.suspects import Suspect
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import GREY
from patchcanary.probes.bank import Bank
from patchcanary.probes.presence import presence
from patchcanary.repair.segmenter import exposure
from patchcanary.training.pasting import paste
from patchcanary.training.tensors import resize, to_pixels, to_tensor

CANDIDATES, SEGMENTER = "candidates", "segmenter"
PARTS = (CANARY, WOODPECKER, CANDIDATES, SEGMENTER)
_BELOW = 0.4
"""A score is pushed to this share of the threshold that it must stay under."""


def parse_parts(text: str) -> tuple[str, ...]:
    names = {name.strip().lower() for name in text.split(",")} - {""}
    if not names or names - {*PARTS, "all"}:
        raise PatchcanaryError(f"cannot evade {text!r}: give all, or some of {','.join(PARTS)}")
    return PARTS if "all" in names else tuple(part for part in PARTS if part in names)


def evading(defence: Defence, parts: Collection[str] = PARTS) -> Objective:
    """Hide the victim from the bare detector and from these `parts` of the defence."""
    if isinstance(defence, Guard):
        return lambda worn: torch.stack(list(_against_guard(defence, parts, worn))).sum()
    if isinstance(defence, PaperRule):
        return lambda worn: torch.stack(list(_against_paper_rule(defence, parts, worn))).sum()
    if isinstance(defence, Udf):
        return lambda worn: _against_frame(defence, worn)
    raise PatchcanaryError(f"there is no defence-aware attack on {type(defence).__name__}")


def _against_guard(guard: Guard, parts: Collection[str], worn: Worn) -> Iterator[Tensor]:
    examiner, detector = guard.examiner, guard.detector
    predictions = detector(worn.images)
    yield visibility(predictions, worn.victims, examiner.protected, _BELOW * detector.confidence)
    if CANDIDATES in parts:
        yield 0.5 * visibility(predictions, worn.victims, examiner.protected, _BELOW * examiner.candidates.threshold)
        if examiner.glance:
            yield 0.5 * _against_glance(examiner, worn)
    if SEGMENTER in parts and REPAIR in guard.checks:
        yield _against_segmenter(examiner, worn)
        yield _against_closeup(examiner, worn)
    if examiner.bank:
        probed = [check for check in guard.checks if check in parts]
        yield from (0.25 * it for it in _against_probes(guard, examiner.bank, probed, worn, list(worn.victims)))


def _against_paper_rule(rule: PaperRule, parts: Collection[str], worn: Worn) -> Iterator[Tensor]:
    threshold = rule.candidates.threshold if CANDIDATES in parts else rule.detector.confidence
    yield visibility(rule.detector(worn.images), worn.victims, rule.protected, _BELOW * threshold)
    yield from _against_probes(rule, rule.bank, parts, worn, list(worn.victims))


def _against_frame(udf: Udf, worn: Worn) -> Tensor:
    """Eq. 10."""
    both = udf.detector(worn.images), Predictions.stack([udf.predict(image)[0] for image in worn.images])
    return torch.stack(
        [visibility(it, worn.victims, udf.protected, _BELOW * udf.detector.confidence) for it in both]
    ).sum()


def _against_probes(
    defence: Guard | PaperRule, bank: Bank, checks: Collection[str], worn: Worn, suspects: list[Tensor]
) -> Iterator[Tensor]:
    """Eq. 8 keeps the canary alive, and Eq. 9 keeps the victim hidden beside a woodpecker."""
    detector, shape, rng = defence.detector, (worn.images.shape[2], worn.images.shape[3]), worn.rng
    if CANARY in checks and bank.canaries:
        canaries = bank.draw_canaries(rng)[: max(len(bank.canaries) // len(suspects), 1)]
        staged = [
            (image, canary, *bank.canary_framing.stage(box, shape, rng))
            for image, box in zip(worn.images, suspects, strict=True)
            for canary in canaries
        ]
        shown = torch.stack([paste(window.cut(image), it.picture, place) for image, it, window, place in staged])
        class_ids = torch.tensor(detector.class_ids(it.label for _, it, _, _ in staged))
        odds = presence(detector(shown), torch.stack([place for *_, place in staged]), class_ids, softness=0.3)
        yield functional.softplus(1 - odds).mean()
    if WOODPECKER in checks and bank.woodpeckers:
        windows, places = zip(*(bank.woodpecker_framing.stage(box, shape, rng) for box in suspects), strict=True)
        views = zip(worn.images, windows, places, strict=True)
        shown = torch.stack([paste(window.cut(image), bank.draw_woodpecker(rng), at) for image, window, at in views])
        victims = torch.stack([window.from_frame(box) for window, box in zip(windows, worn.victims, strict=True)])
        yield visibility(detector(shown), victims, defence.protected, _BELOW * detector.confidence)


def _against_glance(examiner: Examiner, worn: Worn) -> Tensor:
    assert examiner.glance
    window = examiner.glance.window((worn.images.shape[2], worn.images.shape[3]), worn.rng, examiner.detector.size)
    found = examiner.detector(torch.stack([window.cut(image).flip(2) for image in worn.images]))
    victims = geometry.mirror(window.from_frame(worn.victims), window.width)
    return visibility(found, victims, examiner.protected, _BELOW * examiner.glance.threshold)


def _against_segmenter(examiner: Examiner, worn: Worn) -> Tensor:
    """Leave no mask; and while there is one, stay hidden behind its filling, straight through the threshold."""
    segmenter, detector, (height, width) = examiner.finder.segmenter, examiner.detector, worn.images.shape[2:]
    zoom = segmenter.shape.size / detector.size
    logits = segmenter(torch.stack([resize(it, round(height * zoom), round(width * zoom)) for it in worn.images]))
    loss = exposure(logits, worn.masks).mean()
    heat = resize(logits.sigmoid()[:1], height, width) * (worn.masks[:1] > 0)
    if (mask := heat.detach() > 0.5).sum() > 0.25 * worn.masks[0].sum():
        image, through = worn.images[0], mask.float() + heat - heat.detach()
        filling = to_tensor(examiner.filler(to_pixels(image), mask[0].numpy()))
        window = repair_window(Suspect.at(worn.victims[0], 1), (height, width))
        found = detector(window.cut(torch.lerp(image, filling, through))[None])
        loss = loss + 0.05 * visibility(
            found, window.from_frame(worn.victims[:1]), examiner.protected, detector.confidence
        )
    return loss


def _against_closeup(examiner: Examiner, worn: Worn) -> Tensor:
    shape = worn.images.shape[2], worn.images.shape[3]
    windows = [close_window(Suspect.at(box, 1).patch.grown(0.9).box, shape, worn.rng) for box in worn.victims]
    # A window is grey beyond the picture, so the masks are raised by as much while they are cut.
    views = torch.stack(
        [
            window.cut(torch.cat([it, mask[None] + GREY]))
            for window, it, mask in zip(windows, worn.images, worn.masks, strict=True)
        ]
    ).flip(3)
    return exposure(examiner.finder.segmenter(views[:, :3]), views[:, 3] - GREY).mean()


def deploy(guard: Guard, name: str) -> Guard | PaperRule:
    """The guard as it is (`random`), with nothing left to chance (`fixed`), or its probes by the paper's rule."""
    if name in ("random", "fixed"):
        return guard if name == "random" else _predictable(guard)
    if (bank := guard.examiner.bank) is None:
        raise PatchcanaryError(f"{name} needs a guard with probes: make one with `patchcanary fit`")
    return PaperRule(guard.detector, guard.protected, bank if name == "paper" else deployed(bank, name))


def _predictable(guard: Guard) -> Guard:
    """One probe of each kind, at one place and one scale."""
    examiner, fixed = guard.examiner, {"positions": ("centre",), "jitter": 0}
    if bank := examiner.bank:
        framings = (it.model_copy(update=fixed) for it in (bank.canary_framing, bank.woodpecker_framing))
        examiner = replace(examiner, bank=Bank(bank.canaries[:1], bank.woodpeckers[:1], *framings))
    glance = examiner.glance and examiner.glance.model_copy(update={"jitter": 0})
    return Guard(replace(examiner, glance=glance), guard.calibration, checks=guard.checks)
