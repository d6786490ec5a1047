"""The front of MobileNetV4-Conv-S (Qin et al. 2024). Written out, so that no library can upset a guard file."""

from torch import Tensor, nn

from patchcanary.core.errors import PatchcanaryError, first_line

PRETRAINED = "mobilenetv4_conv_small.e2400_r224_in1k"
CHANNELS = (32, 64, 96, 128)
"""Of the levels, whose strides are 4, 8, 16 and 32."""


def layer(
    inputs: int, outputs: int, kernel: int, stride: int = 1, *, groups: int = 1, linear: bool = False
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.Identity() if linear else nn.ReLU(inplace=True))


class _Bottleneck(nn.Module):
    """`before` and `within` are the kernels of its two depthwise layers, or 0 for none."""

    def __init__(self, inputs: int, outputs: int, growth: int, before: int, within: int) -> None:
        super().__init__()
        wide, self.is_residual = inputs * growth, inputs == outputs
        self.layers = nn.ModuleList(
            [
                *([layer(inputs, inputs, before, groups=inputs, linear=True)] if before else []),
                layer(inputs, wide, 1),
                *([layer(wide, wide, within, 1 if self.is_residual else 2, groups=wide)] if within else []),
                layer(wide, outputs, 1, linear=True),
            ]
        )

    def forward(self, features: Tensor) -> Tensor:
        changed = features
        for each in self.layers:
            changed = each(changed)
        return changed + features if self.is_residual else changed


def make_encoder() -> nn.ModuleList:
    third = [(64, 96, 3, 5, 5), *[(96, 96, 2, 0, 3)] * 4, (96, 96, 4, 3, 0)]
    fourth = [(96, 128, 6, 3, 3), (128, 128, 4, 5, 5), (128, 128, 4, 0, 5)]
    return nn.ModuleList(
        [
            nn.Sequential(layer(3, 32, 3, 2), layer(32, 32, 3, 2), layer(32, 32, 1)),
            nn.Sequential(layer(32, 96, 3, 2), layer(96, 64, 1)),
            *(nn.Sequential(*(_Bottleneck(*block) for block in level)) for level in (third, fourth)),
        ]
    )


def load_pretrained(encoder: nn.Module) -> None:
    """ImageNet's weights, from the hub: a few hundred photos are too few to learn from nothing."""
    import timm

    try:
        theirs = timm.create_model(PRETRAINED, pretrained=True).state_dict()
    except (OSError, RuntimeError) as error:
        raise PatchcanaryError(f"cannot download timm/{PRETRAINED}: give --start ({first_line(error)})") from error
    encoder.load_state_dict(dict(zip(encoder.state_dict(), theirs.values(), strict=False)))
