"""The losses that are written for one kind of defence, and the deployments of the guard that an attacker can face."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.adaptive.evasion import (
    CANDIDATES,
    MARGIN,
    PARTS,
    GuardEvasion,
    odds_in,
    probed,
    segmenter_loss,
)
from patchcanary.attacks.objectives import Objective, Worn, excess, predict, visibility
from patchcanary.baselines.filters import Lgs, Sac, smooth_gradients
from patchcanary.baselines.paper import PaperRule, deployed
from patchcanary.baselines.udf import Udf
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.verdict import Defence
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.segmenter import SegmenterNetwork
from patchcanary.guard.checks import CANARY, WOODPECKER
from patchcanary.guard.guard import Guard
from patchcanary.probes import Bank


def parse_parts(text: str) -> tuple[str, ...]:
    """The parts that the text of `--evade` names, in the order of `PARTS`.

    >>> parse_parts("Segmenter, canary")
    ('canary', 'segmenter')
    """
    names = {name.strip().lower() for name in text.split(",")} - {""}
    if not names or names - {*PARTS, "all"}:
        raise PatchcanaryError(f"cannot evade {text!r}: give all, or some of {','.join(PARTS)}")
    return PARTS if "all" in names else tuple(part for part in PARTS if part in names)


def own_objective(
    defence: Defence, detector: Detector, class_ids: Sequence[int], parts: Collection[str] = PARTS
) -> Objective | None:
    """The objective of the `own-loss` attack, or None if the defence offers no loss and none is written here for it."""
    if offered := getattr(defence, "evasion_loss", None):
        return lambda worn: _seen(detector, class_ids, worn, worn.images) + _checked(offered(worn), defence)
    match defence:
        case Guard() | PaperRule():
            return evading(defence, parts)
        case Udf():
            extra_loss = partial(_seen_in_frame, defence)
        case Lgs():
            extra_loss = partial(_seen_after_smoothing, defence)
        case Sac():
            network = SegmenterNetwork.from_weights(defence.segmenter.weights).requires_grad_(False)
            extra_loss = partial(_seen_by_segmenter, network, network.size / defence.detector.size)
        case _:
            return None
    return lambda worn: _seen(defence.detector, defence.protected, worn, worn.images) + extra_loss(worn)


def evading(defence: Guard | PaperRule, parts: Collection[str] = PARTS) -> Objective:
    """The objective that hides the victim from the bare detector and from these `parts` of the defence."""
    return GuardEvasion(defence, parts) if isinstance(defence, Guard) else partial(_paper_rule_loss, defence, parts)


def _checked(loss: object, defence: Defence) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not loss.isfinite():
        raise PatchcanaryError(
            f"{type(defence).__name__}.evasion_loss must give one finite number, as a tensor with a gradient to "
            "worn.images"
        )
    return loss.sum()


def _seen(detector: Detector, class_ids: Sequence[int], worn: Worn, images: Tensor) -> Tensor:
    """How plainly the detector sees the victims in these (B, 3, H, W) versions of their images."""
    return visibility(predict(detector, images), worn.victims, class_ids, MARGIN * detector.confidence)


def _seen_in_frame(udf: Udf, worn: Worn) -> Tensor:
    """How plainly the detector sees the victims inside the defensive frame (Eq. 10 of "Fight Fire with Fire")."""
    framed = forward.stack([udf.predict(image)[0] for image in worn.images])
    return visibility(framed, worn.victims, udf.protected, MARGIN * udf.detector.confidence)


def _seen_after_smoothing(lgs: Lgs, worn: Worn) -> Tensor:
    return _seen(lgs.detector, lgs.protected, worn, torch.stack([smooth_gradients(image) for image in worn.images]))


def _seen_by_segmenter(network: SegmenterNetwork, zoom: float, worn: Worn) -> Tensor:
    return segmenter_loss(network, worn.images, worn.masks, zoom)


def _paper_rule_loss(rule: PaperRule, parts: Collection[str], worn: Worn) -> Tensor:
    """Eq. 8 keeps the canaries alive, Eq. 9 keeps the victim hidden beside a woodpecker, and Eq. 11 leaves no box."""
    detector, bank, rng = rule.detector, rule.bank, worn.rng
    threshold = rule.threshold if CANDIDATES in parts else detector.confidence
    loss = visibility(predict(detector, worn.images), worn.victims, rule.protected, MARGIN * threshold)
    wearers = list(zip(worn.images, worn.victims.numpy(), strict=True))
    if CANARY in parts and bank.canaries:
        views = [
            probed(*wearer, canary.picture, bank.canary_framing, rng, detector.class_id(canary.label))
            for wearer in wearers
            for canary in bank.draw_canaries(max(len(bank.canaries) // len(wearers), 1), rng)
        ]
        loss = loss + functional.softplus(1 - torch.stack(odds_in(detector, views, rule.protected))).mean()
    if WOODPECKER in parts and bank.woodpeckers:
        views = [probed(*wearer, bank.draw_woodpecker(rng), bank.woodpecker_framing, rng) for wearer in wearers]
        loss = loss + excess(torch.stack(odds_in(detector, views, rule.protected)), MARGIN * detector.confidence).mean()
    return loss


def deploy(guard: Guard, name: str) -> Guard | PaperRule:
    """The guard as it is (`random`), with little left to chance (`fixed`), or its probes by the paper's rule."""
    if name in ("random", "fixed"):
        return guard if name == "random" else _predictable(guard)
    if (bank := guard.examiner.bank) is None:
        raise PatchcanaryError(f"{name} needs a guard with probes: make one with `patchcanary fit`")
    return PaperRule(guard.detector, guard.protected, bank if name == "paper" else deployed(bank, name))


def _predictable(guard: Guard) -> Guard:
    """The guard with one probe of each kind at one place, and with no random margin, scale or shift in its windows."""
    bank, fixed = guard.examiner.bank, {"positions": ("centre",), "jitter": 0}
    if bank:
        framings = (framing.model_copy(update=fixed) for framing in (bank.canary_framing, bank.woodpecker_framing))
        bank = Bank(bank.canaries[:1], bank.woodpeckers[:1], *framings)
    looks = {"shift": 0, "fill": (sum(guard.settings.looks.fill) / 2,) * 2}
    settings = guard.settings.changed(suspects={"search_margin": 0}, looks=looks)
    return Guard(replace(guard.examiner, bank=bank, settings=settings), guard.calibration, checks=guard.checks)
