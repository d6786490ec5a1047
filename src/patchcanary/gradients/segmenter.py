"""The patch segmenter in PyTorch, to train and to attack: a U-Net on MobileNetV4, with one logit for each cell."""

import onnx
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Conv2dNormActivation

from patchcanary.core.errors import PatchcanaryError, first_line
from patchcanary.repair.segmenter import CELL, PAD_VALUE, SEGMENTER_GRAPH, STRIDE, SegmenterWeights

ENCODER = "mobilenetv4_conv_small.e2400_r224_in1k"
_ENCODER_CHANNELS = (32, 64, 96, 128)  # At strides of 4, 8, 16 and 32.
_DECODER_CHANNELS = (64, 32, 16)


class SegmenterNetwork(nn.Module):
    """The network that `repair.segmenter.Segmenter` runs as an ONNX graph.

    With `pretrained`, the encoder starts from ImageNet's weights, which are downloaded.

    >>> network = SegmenterNetwork.from_weights(SegmenterWeights.load())
    >>> tuple(network(torch.rand(1, 3, 50, 70)).shape)
    (1, 13, 18)
    """

    def __init__(self, size: int = 384, *, pretrained: bool = False) -> None:
        super().__init__()
        self.size = size
        self.encoder = _encoder(pretrained)
        coarse_channels = (_ENCODER_CHANNELS[-1], *_DECODER_CHANNELS)
        self.decoder = nn.ModuleList(map(_Merge, coarse_channels, reversed(_ENCODER_CHANNELS[:-1]), _DECODER_CHANNELS))
        self.head = nn.Conv2d(_DECODER_CHANNELS[-1], 1, 1)
        # The head follows a ReLU, so it needs weights of both signs to be sure either way.
        signs = (-1.0) ** torch.arange(_DECODER_CHANNELS[-1])
        self.head.load_state_dict({"weight": 0.4 * signs.view(1, -1, 1, 1), "bias": torch.tensor([-1.5])})
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_weights(cls, weights: SegmenterWeights) -> "SegmenterNetwork":
        """The network with these weights, in evaluation mode."""
        network = cls(weights.size)
        for name, tensor in network.stored_tensors().items():
            if name not in weights.arrays or weights.arrays[name].shape != tensor.shape:
                raise PatchcanaryError(f"the segmenter has no weights for {name}: train it again")
            tensor.copy_(torch.tensor(weights.arrays[name]))
        return network.eval()

    def to_weights(self) -> SegmenterWeights:
        """A copy of the weights as they are stored, with the convolutions in float16."""
        tensors = {name: value.half() if value.ndim == 4 else value for name, value in self.stored_tensors().items()}
        return SegmenterWeights({name: value.cpu().numpy().copy() for name, value in tensors.items()}, self.size)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) images in 0..1, of any size, to (B, H / CELL, W / CELL) float32 logits, rounded up."""
        height, width = images.shape[2:]
        margins = 0, -width % STRIDE, 0, -height % STRIDE
        padded = functional.pad(images.to(self.head.weight.device), margins, value=PAD_VALUE / 255)
        logits = self.logits(padded.contiguous(memory_format=torch.channels_last))
        return logits[:, : -(-height // CELL), : -(-width // CELL)].float().to(images.device)

    def logits(self, images: Tensor) -> Tensor:
        """The logits of images that need no padding, since their sides are multiples of `STRIDE`."""
        features, skips = images * 4.4 - 2, []
        for level in self.encoder:
            features = level(features)
            skips.append(features)
        for merge, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            features = merge(features, skip)
        return self.head(features)[:, 0]

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors by their names in the ONNX graph, which lists them in forward order whatever timm calls them."""
        names = [entry.name for entry in onnx.load(SEGMENTER_GRAPH).graph.input[1:]]
        tensors = [tensor for tensor in self.state_dict().values() if tensor.is_floating_point()]
        return dict(zip(names, tensors, strict=True))


def exposure(logits: Tensor, masks: Tensor) -> Tensor:
    """The (B,) losses of an attacker: how plainly the segmenter sees the patches with the (B, H, W) opacity `masks`."""
    near = functional.adaptive_max_pool2d(masks, logits.shape[1:]) > 0.1
    return (functional.softplus(logits + 2) * near).sum((1, 2)) / near.sum((1, 2)).clamp(min=1)


class _Merge(nn.Module):
    """A level of the decoder. Adding the skip connection is cheaper than concatenating it."""

    def __init__(self, coarse: int, fine: int, outputs: int) -> None:
        super().__init__()
        self.coarse = nn.Conv2d(coarse, outputs, 1, bias=False)
        self.fine = nn.Conv2d(fine, outputs, 1)
        self.layer = Conv2dNormActivation(outputs, outputs)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        enlarged = functional.interpolate(self.coarse(coarse), scale_factor=2)
        return self.layer((enlarged + self.fine(fine)).relu_())


def _encoder(pretrained: bool) -> nn.ModuleList:
    """MobileNetV4-Conv-S (Qin et al. 2024), up to the third block of its coarsest level."""
    try:
        model = timm.create_model(ENCODER, pretrained=pretrained)
    except (OSError, RuntimeError) as error:
        raise PatchcanaryError(f"cannot download timm/{ENCODER}: give --start ({first_line(error)})") from error
    first, second, third, fourth = model.blocks[:4]
    return nn.ModuleList([nn.Sequential(model.conv_stem, model.bn1, first), second, third, fourth[:3]])
