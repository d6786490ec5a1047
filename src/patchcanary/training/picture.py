"""A picture that is learned by gradient descent: an attack patch, a canary or a woodpecker."""

import torch
from torch import Tensor, nn

from patchcanary.training.tensors import resize


class LearnedPicture(nn.Module):
    """Free pixels plus coarser layers, so that a step also moves large shapes, which survive printing and distance.

    A fourth channel, the opacity, is learned like the others.
    """

    def __init__(self, start: Tensor, coarseness: float = 0.4) -> None:
        super().__init__()
        self.coarseness = coarseness
        channels, height, width = start.shape
        self.pixels = nn.Parameter(start.clone())
        self.coarse = nn.ParameterList(
            torch.zeros(channels, -(-height // cell), -(-width // cell)) for cell in (2, 4, 8)
        )

    def forward(self) -> Tensor:
        height, width = self.pixels.shape[1:]
        return self.pixels + sum(self.coarseness * resize(layer, height, width) for layer in self.coarse)

    @torch.no_grad()
    def project(self) -> None:
        """Fold the last step into the pixels and bring them back into 0..1."""
        self.pixels.copy_(self().clamp(0, 1))
        for layer in self.coarse:
            layer.zero_()
