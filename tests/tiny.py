"""A real but tiny detector, trained on drawn scenes, so that effects can be tested with nothing to download.

Training gives another network on each kind of CPU, so its result is stored. `python tests/tiny.py` makes it anew.
"""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from patchcanary import Detector, Predictions

NAMES = ("person", "zebra", "ball")
SHAPE = 192, 256
WEIGHTS, PATCH = (Path(__file__).parent / "stored" / name for name in ("tiny.pt", "tiny-patch.png"))
_CELL, _STEPS, _BATCH, _TRAINING_SIDE = 16, 700, 12, 160


def _colour(rng):
    return rng.integers(20, 235, 3).tolist()


def background(rng, shape=SHAPE):
    pixels = cv2.resize(rng.integers(70, 190, (3, 4, 3), np.uint8), shape[::-1], interpolation=cv2.INTER_LINEAR)
    for _ in range(3):
        corner = (rng.uniform(0, 1, 2) * shape[::-1]).astype(int)
        cv2.rectangle(pixels, corner, corner + rng.integers(8, 50, 2), _colour(rng), -1)
    return pixels


def draw_person(pixels, left, top, height, rng):
    """Draws on `pixels`, and gives the box."""
    width = 0.42 * height

    def at(across, down):
        return round(left + across * width), round(top + down * height)

    shirt, trousers = _colour(rng), rng.integers(10, 90, 3).tolist()
    cv2.rectangle(pixels, at(0.15, 0.55), at(0.43, 1), trousers, -1)
    cv2.rectangle(pixels, at(0.57, 0.55), at(0.85, 1), trousers, -1)
    cv2.rectangle(pixels, at(0, 0.2), at(1, 0.58), shirt, -1)
    cv2.circle(pixels, at(0.5, 0.1), round(0.1 * height), (225, 175, 140), -1)
    return [left, top, left + width, top + height]


def _draw_thing(pixels, class_id, left, top, side, rng):
    box = [left, top, left + side, top + side]
    if NAMES[class_id] == "ball":
        cv2.circle(pixels, (left + side // 2, top + side // 2), side // 2, _colour(rng), -1)
        return box
    # Faint at times, as a translucent canary is.
    striped, opacity = pixels.copy(), rng.uniform(0.25, 1)
    for stripe in range(9):
        corners = (left + stripe * side // 9, top), (left + (stripe + 1) * side // 9, top + side)
        cv2.rectangle(striped, *corners, (255 * (stripe % 2),) * 3, -1)
    cv2.addWeighted(striped, opacity, pixels, 1 - opacity, 0, pixels)
    return box


def photo(seed, shape=SHAPE):
    """A scene with one large person, and their box."""
    rng = np.random.default_rng([1, seed])
    pixels, height = background(rng, shape), int(rng.integers(105, 140))
    left, top = int(rng.integers(10, shape[1] - 70)), int(rng.integers(5, shape[0] - height - 4))
    return pixels, np.float32(draw_person(pixels, left, top, height, rng))


def _example(rng):
    side = _TRAINING_SIDE
    pixels, class_id = background(rng, (side, side)), int(rng.choice([0, 0, 0, 1, 2]))
    size = int(rng.integers(60, 150) if class_id == 0 else rng.integers(40, 90))
    left, top = int(rng.integers(0, side - (size if class_id else size * 0.42))), int(rng.integers(0, side - size))
    if class_id:
        return pixels, _draw_thing(pixels, class_id, left, top, size, rng), class_id
    box = draw_person(pixels, left, top, size, rng)
    if rng.random() < 0.4:  # A plain card must not hide anyone.
        centre, reach = np.array([left + 0.21 * size, top + 0.45 * size]), 0.17 * size
        cv2.rectangle(pixels, (centre - reach).astype(int), (centre + reach).astype(int), _colour(rng), -1)
    return pixels, box, class_id


class Network(nn.Module):
    """Gives YOLOv8's layout: (B, 4 + classes, cells), with centres and sizes in pixels."""

    def __init__(self):
        super().__init__()
        layers = []
        for inputs, outputs, stride, dilation in (
            *((3, 16, 2, 1), (16, 16, 2, 1), (16, 32, 2, 1), (32, 48, 2, 1)),
            *((48, 48, 1, 1), (48, 48, 1, 2)),
        ):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(48, 4 + len(NAMES), 1))
        nn.init.constant_(self.layers[-1].bias[4:], -4)

    def forward(self, images):
        raw = self.layers(images).float()
        rows, columns = torch.meshgrid(torch.arange(raw.shape[2]), torch.arange(raw.shape[3]), indexing="ij")
        centres = (torch.stack([columns, rows]) + 0.5 + raw[:, :2]) * _CELL
        return torch.cat([centres, 64 * raw[:, 2:4].clamp(max=2).exp(), raw[:, 4:].sigmoid()], 1).flatten(2)


class TinyDetector(Detector):
    nms_iou = 0.5

    def __init__(self, network):
        super().__init__("tiny", NAMES, size=max(SHAPE))
        self.network = network

    def predict(self, images):
        rows = self.network(images).transpose(1, 2)
        centres, sizes = rows[..., :2], rows[..., 2:4]
        return Predictions(torch.cat([centres - sizes / 2, centres + sizes / 2], -1), rows[..., 4:])


def train():
    """The weights of a new network."""
    rng = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        detector = TinyDetector(Network().to(memory_format=torch.channels_last))
    optimiser = torch.optim.Adam(detector.network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=_STEPS)
    axis = (torch.arange(_TRAINING_SIDE // _CELL) + 0.5) * _CELL
    cells = torch.cartesian_prod(axis, axis).flip(1)
    for _ in range(_STEPS):
        examples = [_example(rng) for _ in range(_BATCH)]
        images, boxes, class_ids = (torch.tensor(np.array(part)) for part in zip(*examples, strict=True))
        found, boxes = detector.predict(images.permute(0, 3, 1, 2) / 255), boxes.float()
        distance = (cells - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2).abs().amax(-1)
        near = distance < _CELL
        wanted = near[..., None] * functional.one_hot(class_ids, len(NAMES))[:, None].float()
        # Cells on the edge of the centre may say either.
        weights = (near | (distance > 1.4 * _CELL))[..., None].float()
        loss = functional.binary_cross_entropy(found.scores, wanted, weights, reduction="sum") / near.sum()
        targets = boxes[:, None].expand_as(found.boxes)
        loss = loss + 2 * generalized_box_iou_loss(found.boxes[near], targets[near], "mean")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return detector.network.state_dict()


def load(weights):
    network = Network()
    network.load_state_dict(torch.load(weights))
    return TinyDetector(network.eval().requires_grad_(False).to(memory_format=torch.channels_last))


def train_patch(detector):
    """A (20, 20, 3) patch that hides the people of `photo` when it is worn as `wear` puts it."""
    rng = np.random.default_rng(0)
    patch = torch.tensor(rng.uniform(0, 1, (1, 3, 20, 20)), dtype=torch.float32, requires_grad=True)
    optimiser = torch.optim.Adam([patch], 0.2)
    for step in range(300):
        images = []
        for pixels, box in (photo(10_000 + 4 * step + number, (160, 128)) for number in range(4)):
            left, top, side = _patch_place(box)
            images.append(torch.tensor(pixels).permute(2, 0, 1) / 255)
            images[-1][:, top : top + side, left : left + side] = functional.interpolate(patch, side, mode="bilinear")
        scores = detector.predict(torch.stack(images)).scores[..., 0]
        optimiser.zero_grad()
        scores.logit(1e-6).logsumexp(1).clamp(min=-4).mean().backward()
        optimiser.step()
        patch.data.clamp_(0, 1)
    return (255 * patch.detach()[0].permute(1, 2, 0)).byte().contiguous().numpy()


def wear(pixels, box, patch):
    """A copy of the picture with the patch where the benchmark puts it."""
    left, top, side = _patch_place(box)
    worn = pixels.copy()
    worn[top : top + side, left : left + side] = cv2.resize(patch, (side, side))
    return worn


def _patch_place(box):
    x1, y1, x2, y2 = box
    side = round(((x2 - x1) * (y2 - y1) / 4) ** 0.5)
    return round((x1 + x2 - side) / 2), round(y1 + 0.45 * (y2 - y1) - side / 2), side


if __name__ == "__main__":
    torch.save(train(), WEIGHTS)
    cv2.imwrite(str(PATCH), train_patch(load(WEIGHTS))[..., ::-1])
