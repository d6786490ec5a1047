"""AdvPatch's terms that keep a patch smooth and within a printer's colours."""

import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = torch.tensor([14, 104, 194]) / 255
_PALETTE = torch.cat([torch.cartesian_prod(_LEVELS, _LEVELS, _LEVELS), torch.tensor([[59], [149]]).repeat(1, 3) / 255])


def total_variation(patch: Tensor) -> Tensor:
    """The differences between neighbouring pixels of a (3, H, W) patch, over the number of values."""
    return (patch.diff(dim=1).abs().sum() + patch.diff(dim=2).abs().sum()) / patch.numel()


def non_printability(patch: Tensor) -> Tensor:
    """Each pixel's distance to the nearest colour of a muted palette, over the number of values."""
    distances = ((patch.flatten(1).T[:, None] - _PALETTE).square().sum(-1) + 1e-6).sqrt()
    return distances.amin(1).sum() / patch.numel()


def median_filter(patch: Tensor) -> Tensor:
    """AdvPatch's 7 x 7 filter at its 300 pixels, in proportion at other sizes."""
    reach = int(3.5 * min(patch.shape[1:]) / 300)
    if reach == 0:
        return patch
    padded = functional.pad(patch[None], (reach,) * 4, mode="reflect")[0]
    return padded.unfold(1, 2 * reach + 1, 1).unfold(2, 2 * reach + 1, 1).flatten(3).median(-1).values
