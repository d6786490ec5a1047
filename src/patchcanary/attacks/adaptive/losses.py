"""The losses that are written for one kind of defence, and the deployments of the guard that an attacker can face."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import singledispatch

import torch
from torch import Tensor
from torch.nn import functional

from patchcanary.attacks.adaptive.evasion import CANDIDATES, MARGIN, PARTS, GuardEvasion, odds_in, probed, zoomed
from patchcanary.attacks.objectives import Objective, Worn, excess, predict, visibility
from patchcanary.baselines.filters import Lgs, Sac, smooth_gradients
from patchcanary.baselines.paper import PaperRule, deployed
from patchcanary.baselines.udf import Udf
from patchcanary.core.defence import Defence
from patchcanary.core.errors import PatchcanaryError
from patchcanary.detectors.base import Detector
from patchcanary.gradients import forward
from patchcanary.gradients.segmenter import SegmenterNetwork, exposure
from patchcanary.gradients.tensors import in_bfloat16
from patchcanary.guard.checks import CANARY, WOODPECKER
from patchcanary.guard.guard import Guard
from patchcanary.probes.bank import Bank


def parse_parts(text: str) -> tuple[str, ...]:
    """From the text of `--evade` to names in their standing order.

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
    """Hiding plus the defence's `evasion_loss(worn)` if it has one, or else the objective for its kind, or None."""
    if offered := getattr(defence, "evasion_loss", None):
        return lambda worn: _seen(detector, class_ids, worn, worn.images) + _checked(offered(worn), defence)
    is_known = evading.dispatch(type(defence)) is not evading.dispatch(object)
    return evading(defence, parts) if is_known else None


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


@singledispatch
def evading(defence: Defence, parts: Collection[str] = PARTS) -> Objective:
    """The objective that hides the victim from the bare detector and from these `parts` of the defence."""
    raise PatchcanaryError(f"no loss is known for {type(defence).__name__}")


evading.register(Guard, GuardEvasion)


@evading.register
def _against_paper_rule(rule: PaperRule, parts: Collection[str] = PARTS) -> Objective:
    """Eq. 8 keeps the canaries alive, Eq. 9 keeps the victim hidden beside a woodpecker, and Eq. 11 leaves no box."""
    detector, bank = rule.detector, rule.bank
    threshold = rule.threshold if CANDIDATES in parts else detector.confidence

    def loss(worn: Worn) -> Tensor:
        total = visibility(predict(detector, worn.images), worn.victims, rule.protected, MARGIN * threshold)
        wearers, rng = list(zip(worn.images, worn.victims.numpy(), strict=True)), worn.rng
        if CANARY in parts and bank.canaries:
            shown = [
                probed(*wearer, canary.picture, bank.canary_framing, rng, detector.class_id(canary.label))
                for wearer in wearers
                for canary in bank.draw_canaries(max(len(bank.canaries) // len(wearers), 1), rng)
            ]
            total = total + functional.softplus(1 - torch.stack(odds_in(detector, shown, rule.protected))).mean()
        if WOODPECKER in parts and bank.woodpeckers:
            shown = [probed(*it, bank.draw_woodpecker(rng), bank.woodpecker_framing, rng) for it in wearers]
            odds = torch.stack(odds_in(detector, shown, rule.protected))
            total = total + excess(odds, MARGIN * detector.confidence).mean()
        return total

    return loss


@evading.register
def _against_frame(udf: Udf, parts: Collection[str] = PARTS) -> Objective:
    """Eq. 10: hidden both with the defensive frame and without."""

    def loss(worn: Worn) -> Tensor:
        both = predict(udf.detector, worn.images), forward.stack([udf.predict(image)[0] for image in worn.images])
        threshold = MARGIN * udf.detector.confidence
        return torch.stack([visibility(it, worn.victims, udf.protected, threshold) for it in both]).sum()

    return loss


@evading.register
def _against_smoothing(lgs: Lgs, parts: Collection[str] = PARTS) -> Objective:
    """Hidden both with the smoothing and without, by its exact gradient."""

    def loss(worn: Worn) -> Tensor:
        smoothed = torch.stack([smooth_gradients(image) for image in worn.images])
        return torch.stack([_seen(lgs.detector, lgs.protected, worn, it) for it in (worn.images, smoothed)]).sum()

    return loss


@evading.register
def _against_segmenter(sac: Sac, parts: Collection[str] = PARTS) -> Objective:
    """Hidden, with no mask to complete."""
    network = SegmenterNetwork.from_weights(sac.segmenter.weights).requires_grad_(False)

    def loss(worn: Worn) -> Tensor:
        with in_bfloat16("cpu", wanted=True):
            logits = network(zoomed(worn.images, network.size / sac.detector.size))
        return _seen(sac.detector, sac.protected, worn, worn.images) + exposure(logits, worn.masks).mean()

    return loss


def deploy(guard: Guard, name: str) -> Guard | PaperRule:
    """The guard as it is (`random`), with little left to chance (`fixed`), or its probes by the paper's rule."""
    if name in ("random", "fixed"):
        return guard if name == "random" else _predictable(guard)
    if (bank := guard.examiner.bank) is None:
        raise PatchcanaryError(f"{name} needs a guard with probes: make one with `patchcanary fit`")
    return PaperRule(guard.detector, guard.protected, bank if name == "paper" else deployed(bank, name))


def candidate_threshold(defence: Guard | PaperRule) -> float:
    """The score over which a weak box draws the defence's attention."""
    return defence.threshold if isinstance(defence, PaperRule) else defence.settings.suspects.weak_score


def _predictable(guard: Guard) -> Guard:
    """One probe of each kind at one place, and windows with no random margin, scale or shift."""
    bank, fixed = guard.examiner.bank, {"positions": ("centre",), "jitter": 0}
    if bank:
        framings = (it.model_copy(update=fixed) for it in (bank.canary_framing, bank.woodpecker_framing))
        bank = Bank(bank.canaries[:1], bank.woodpeckers[:1], *framings)
    looks = {"shift": 0, "fill": (sum(guard.settings.looks.fill) / 2,) * 2}
    settings = guard.settings.changed(suspects={"search_margin": 0}, looks=looks)
    return Guard(replace(guard.examiner, bank=bank, settings=settings), guard.calibration, checks=guard.checks)
