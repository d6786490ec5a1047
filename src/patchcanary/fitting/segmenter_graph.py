"""Exporting the segmenter's ONNX graph, which a guard runs with no PyTorch."""

from pathlib import Path

import torch
from torch import Tensor, nn

from patchcanary.gradients.segmenter import SegmenterNetwork
from patchcanary.repair.segmenter import SEGMENTER_GRAPH, STRIDE, SegmenterWeights


def export_graph(path: Path = SEGMENTER_GRAPH) -> None:
    """Write the graph: uint8 (B, H, W, 3) images and the weights in, probability out."""
    # The weights must be trained ones, since the exporter merges inputs whose values are equal.
    network = SegmenterNetwork.from_weights(SegmenterWeights.load())
    # Inputs are named by their place in the state, where batch norm's counters have one too.
    stored = iter(network.stored_tensors())
    names = [next(stored) if tensor.is_floating_point() else name for name, tensor in network.state_dict().items()]
    torch.onnx.export(
        _OnPixels(network).eval(),
        (torch.zeros(1, STRIDE, STRIDE, 3, dtype=torch.uint8),),
        path,
        input_names=["images", *names],
        output_names=["probability"],
        dynamic_axes={
            "images": {0: "batch", 1: "height", 2: "width"},
            "probability": {0: "batch", 1: "rows", 2: "columns"},
        },
        export_params=False,
        do_constant_folding=False,
        opset_version=17,
        dynamo=False,
    )


class _OnPixels(nn.Module):
    def __init__(self, network: SegmenterNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network.logits(pixels.permute(0, 3, 1, 2).float() / 255).sigmoid()
