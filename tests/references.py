"""Each kind of detector beside its own library, or beside a plain reading of its published layout."""

import shutil
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import tiny as drawn
import torch
import torchvision
from torch import nn

from patchcanary import Detector, Predictions, load_detector
from patchcanary.detectors import DEFAULT_DETECTOR
from patchcanary.detectors.names import COCO


@dataclass
class Pair:
    detector: Detector
    own: Any
    """From RGB pixels to the reference's boxes, scores and labels."""
    model: Any = None
    is_trained: bool = True


def export_yolo(source, folder, **options):
    from ultralytics import YOLO

    return YOLO(shutil.copyfile(source, folder / source.name)).export(format="onnx", simplify=False, **options)


def ultralytics_own(model, **options):
    def own(pixels):
        result = model.predict(pixels[..., ::-1], device="cpu", verbose=False, **options)[0]
        return result.boxes.xyxy, result.boxes.conf, [result.names[int(index)] for index in result.boxes.cls]

    return own


def checkpoint(name, fixture, folder, runtime=None):
    from ultralytics import YOLO

    path = fixture("shared") / "models" / f"{name}.pt"
    model, detector = YOLO(path), load_detector(path, device="cpu", runtime=runtime, size=320)
    return Pair(detector, ultralytics_own(model, imgsz=320), None if runtime else model)


def exported(name, fixture, folder, **options):
    from ultralytics import YOLO

    path = export_yolo(fixture("shared") / "models" / f"{name}.pt", folder, imgsz=320, **options)
    return Pair(load_detector(path, device="cpu"), ultralytics_own(YOLO(path, task="detect"), imgsz=320))


def enliven(network, images):
    """Seeded weights whose batch norm has seen a picture, so that the answers depend on the input."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    network.train()(images)
    return network.eval()


def seeded_yolo26(portrait):
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO("yolo26n.yaml")
    with torch.no_grad():
        photo = torch.from_numpy(cv2.resize(portrait, (160, 160))).permute(2, 0, 1) / 255
        enliven(model.model, torch.stack([photo, photo.flip(1), photo.flip(2), torch.rand_like(photo)]))
        for level in model.model.model[-1].one2one_cv3:
            level[-1].weight.mul_(0.05)
            level[-1].bias.normal_(-2, 0.02)
    return model


def nms_free(fixture, folder, is_exported=True):
    from ultralytics import YOLO

    seeded_yolo26(fixture("portrait")).save(path := folder / "m.pt")
    if is_exported:
        path = YOLO(path).export(format="onnx", simplify=False, imgsz=160, nms=False, dynamic=True)
    told = {"convention": "rgb"} if is_exported else {"head": "nms-free", "size": 160}
    detector = load_detector(path, device="cpu", **told)
    detector = detector.with_settings(confidence=float(np.median(detector.look(fixture("portrait")).weak.scores)))
    own = ultralytics_own(YOLO(path, task="detect"), imgsz=160, conf=detector.confidence, nms=False)
    return Pair(detector, own, is_trained=False)


def plain_reading(path, side, decode, fit="centre", bgr255=False, channels_last=False):
    """The steps of each family's own demo: scale, pad, run, decode, threshold, NMS."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def own(pixels):
        height, width = pixels.shape[:2]
        gain = side / max(height, width)
        new = (side, side) if fit == "stretch" else (round(width * gain), round(height * gain))
        left, top = ((side - new[0]) // 2, (side - new[1]) // 2) if fit == "centre" else (0, 0)
        canvas = np.full((1, side, side, 3), 114, np.float32)
        canvas[0, top : top + new[1], left : left + new[0]] = cv2.resize(pixels, new)
        canvas = canvas[..., ::-1] if bgr255 else canvas / 255
        canvas = np.ascontiguousarray(canvas if channels_last else canvas.transpose(0, 3, 1, 2))
        rows = torch.tensor(np.array(decode(session.run(None, {session.get_inputs()[0].name: canvas}), side))).float()
        scores, classes = rows[:, 4:].max(1)
        boxes = torchvision.ops.box_convert(rows[:, :4], "cxcywh", "xyxy")[scores > 0.25]
        scores, classes = scores[scores > 0.25], classes[scores > 0.25]
        keep = torchvision.ops.batched_nms(boxes, scores, classes, 0.45)
        scale = torch.tensor([width / new[0], height / new[1]] * 2)
        return (
            (boxes[keep] - torch.tensor([left, top] * 2)) * scale,
            scores[keep],
            [COCO[class_id] for class_id in classes[keep]],
        )

    return own


def sigmoid(value):
    return 1 / (1 + np.exp(-value))


def read_v5(outputs, side):
    rows = outputs[0][0]
    return np.c_[rows[:, :4], rows[:, 5:] * rows[:, 4:5]]


def read_yolox(outputs, side):
    cells = np.array([(x, y, step) for step in (8, 16, 32) for y in range(side // step) for x in range(side // step)])
    rows = outputs[0][0]
    return np.c_[
        (rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:], rows[:, 5:] * rows[:, 4:5]
    ]


def read_v2(outputs, side):
    anchors = [(0.57273, 0.677385), (1.87446, 2.06253), (3.33843, 5.47434), (7.88282, 3.52778), (9.77052, 9.16828)]
    rows = []
    for y, x, anchor in np.ndindex(side // 32, side // 32, 5):
        tx, ty, tw, th, sure, *classes = outputs[0][0, 85 * anchor : 85 * anchor + 85, y, x]
        box = x + sigmoid(tx), y + sigmoid(ty), anchors[anchor][0] * np.exp(tw), anchors[anchor][1] * np.exp(th)
        rows.append([*np.multiply(box, 32), *(sigmoid(sure) * np.exp(classes) / np.exp(classes).sum())])
    return rows


V3_ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
V4_ANCHORS = [12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401]
V4_TINY_ANCHORS = [23, 27, 37, 58, 81, 82, 81, 82, 135, 169, 344, 319]


def read_levels(anchors, reaches, cell_of, outputs, side, squared=False):
    """Darknet's [yolo] layer, where `reaches` is each level's scale_x_y and `squared` is new_coords."""
    rows, outputs = [], sorted(outputs, key=np.size, reverse=True)
    for level, step, reach, sizes in zip(
        outputs, (8, 16, 32)[-len(outputs) :], reaches, np.reshape(anchors, (-1, 3, 2)), strict=True
    ):
        for y, x, anchor in np.ndindex(side // step, side // step, 3):
            cell = cell_of(level[0], y, x, anchor)
            centre = (sigmoid(cell[:2]) * reach - (reach - 1) / 2 + (x, y)) * step
            gain = (2 * sigmoid(cell[2:4])) ** 2 if squared else np.exp(cell[2:4])
            rows.append([*centre, *(gain * sizes[anchor]), *(sigmoid(cell[4]) * sigmoid(cell[5:]))])
    return rows


def logit(value):
    return np.log(value / (1 - value))


CELLS = {
    "logits": lambda level, y, x, anchor: level[85 * anchor : 85 * anchor + 85, y, x],
    "sigmoids": lambda level, y, x, anchor: logit(level[85 * anchor : 85 * anchor + 85, y, x]),
    "anchors first": lambda level, y, x, anchor: level[anchor, y, x],
    "v4 levels": lambda level, y, x, anchor: np.r_[level[y, x, anchor, :4], logit(level[y, x, anchor, 4:])],
}
"""For each layout of levels, one anchor's logits."""


def read_v4_corners(outputs, side):
    corners = outputs[0][0, :, 0] * side
    return np.c_[(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2], outputs[1][0]]


class Layout(nn.Module):
    """A seeded network with a family's published outputs."""

    def __init__(self, family, classes=80, count=3):
        super().__init__()
        torch.manual_seed(0)
        self.family, self.row, self.count = family, 5 + classes, count
        self.cell = nn.Conv2d(3, (5 if family == "v2" else 3) * self.row, 2, 2)
        nn.init.normal_(self.cell.weight, std=1.6 if family == "v2" else 0.5)

    def forward(self, images):
        images = images.permute(0, 3, 1, 2) if self.family == "v4 levels" else images
        levels = [self.cell(nn.functional.avg_pool2d(images, step // 2) * 2 - 1) for step in (8, 16, 32)]
        if self.family == "v2":
            return levels[2] * torch.tensor([0.2] * 4 + [1] * (self.row - 4)).repeat(5).view(1, -1, 1, 1)
        levels = [level.permute(0, 2, 3, 1).reshape(1, *level.shape[2:], 3, self.row) for level in levels]
        levels = [torch.cat([level[..., :4] / 4, level[..., 4:] - 1.5], -1) for level in levels]
        # The cells of a plain padding would tie, and NMS could keep either.
        levels = [level + torch.arange(level.numel()).float().view(level.shape).sin() / 50 for level in levels]
        if self.family == "anchors first":
            return tuple(level.permute(0, 3, 1, 2, 4) for level in levels)
        if self.family in ("logits", "sigmoids"):
            # Darknet gives its coarsest level first.
            levels = [level.flatten(3).permute(0, 3, 1, 2) for level in levels[::-1][: self.count]]
            return tuple(level.sigmoid() if self.family == "sigmoids" else level for level in levels)
        levels = [torch.cat([level[..., :4], level[..., 4:].sigmoid()], -1) for level in levels]
        if self.family == "v4 levels":
            return tuple(levels)
        rows = torch.cat([level.reshape(1, -1, self.row) for level in levels], 1)
        centres, sizes = (rows[..., :2] * 4).sigmoid(), rows[..., 2:4].sigmoid() / 2
        return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)[:, :, None], rows[..., 5:] * rows[..., 4:5]


def write_graph(module, shape, path):
    torch.onnx.export(module, (torch.zeros(shape),), path, opset_version=13, dynamo=False)
    return path


def built(family, decode, fixture, folder, fit="stretch", count=3, **told):
    last = family == "v4 levels"
    shape = (1, 96, 96, 3) if last else (1, 3, 96, 96)
    path = write_graph(Layout(family, count=count), shape, folder / "model.onnx")
    own = plain_reading(path, 96, decode, fit, channels_last=last)
    return Pair(load_detector(path, device="cpu", convention="rgb", **told), own, is_trained=False)


def levels(family, sizes, reaches, squared=False, **options):
    decode = partial(read_levels, sizes, reaches, CELLS[family], squared=squared)
    return partial(built, family, decode, count=len(reaches), **options)


def yolov5_levels(fixture, folder):
    """Real weights for raw levels: YOLOv5n cut before its decoding, which YOLOv7-tiny shares with its anchors."""
    import onnx

    whole = fixture("shared") / "models" / "yolov5n.onnx"
    graph = onnx.load(whole)
    lengths = {weight.name: weight.dims[0] for weight in graph.graph.initializer if weight.dims}
    ends = [node.output[0] for node in graph.graph.node if node.op_type == "Conv" and lengths[node.input[1]] == 255]
    onnx.utils.extract_model(whole, folder / "cut.onnx", [graph.graph.input[0].name], ends)
    return Pair(load_detector(folder / "cut.onnx", head="yolov7-tiny"), plain_reading(whole, 640, read_v5))


def shared_graph(name, side, decode, fixture, folder, **options):
    path = fixture("shared") / "models" / name
    return Pair(load_detector(path, device="cpu"), plain_reading(path, side, decode, **options))


def transformers_own(model, processor, threshold):
    @torch.no_grad()
    def own(pixels):
        output = model.eval()(**processor(pixels, return_tensors="pt"))
        [found] = processor.post_process_object_detection(output, threshold, [pixels.shape[:2]])
        return found["boxes"], found["scores"], [model.config.id2label[int(index)] for index in found["labels"]]

    return own


def detr(fixture, folder):
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained(DEFAULT_DETECTOR)
    processor = AutoImageProcessor.from_pretrained(DEFAULT_DETECTOR, size={"shortest_edge": 320, "longest_edge": 320})
    return Pair(fixture("detr").with_settings(size=320), transformers_own(model, processor, 0.5), model)


def rt_detr(fixture, folder):
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrImageProcessor, RTDetrResNetConfig

    torch.manual_seed(0)
    backbone = RTDetrResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=[1] * 4, out_indices=[2, 3, 4])
    small = {"encoder_hidden_dim": 32, "d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1}
    channels = {"encoder_in_channels": [16, 32, 64], "decoder_in_channels": [32] * 3, "initializer_range": 0.2}
    model = RTDetrForObjectDetection(
        RTDetrConfig(backbone_config=backbone, num_labels=3, num_queries=40, **small, **channels)
    )
    processor = RTDetrImageProcessor(size={"height": 160, "width": 160})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    model, detector = RTDetrForObjectDetection.from_pretrained(folder), load_detector(folder, device="cpu")
    scores = detector.look(fixture("portrait")).weak.scores
    detector = detector.with_settings(confidence=float(np.quantile(scores, 0.85)))
    return Pair(detector, transformers_own(model, processor, detector.confidence), model, is_trained=False)


def faster_rcnn(fixture, folder):
    torch.manual_seed(0)
    sizes = {"min_size": 160, "max_size": 160, "rpn_post_nms_top_n_test": 20, "box_score_thresh": 0.3}
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, **sizes)
    with torch.no_grad():
        enliven(model.backbone, torch.randn(2, 3, 160, 160))
        model.roi_heads.box_predictor.cls_score.weight.mul_(25)

    @torch.no_grad()
    def own(pixels):
        [found] = model.eval()([torch.from_numpy(pixels).permute(2, 0, 1) / 255])
        return found["boxes"], found["scores"], [detector.class_names[index] for index in found["labels"]]

    detector = load_detector(model.eval(), device="cpu", confidence=0.3)
    return Pair(detector, own, model, is_trained=False)


class MyDetector(Detector):
    """As docs/detectors.md shows."""

    def __init__(self, model, names):
        super().__init__("mine", names, size=320, confidence=0.25)
        self.model = model.eval().requires_grad_(False)

    def predict(self, images):
        rows = self.model(images)[0].transpose(1, 2)
        return Predictions(torchvision.ops.box_convert(rows[..., :4], "cxcywh", "xyxy"), rows[..., 4:])


def users_own(fixture, folder):
    from ultralytics import YOLO

    network, reference = (YOLO(fixture("yolo_path")) for _ in range(2))
    return Pair(MyDetector(network.model, COCO), ultralytics_own(reference, imgsz=320))


class Exported(nn.Module):
    """The tiny detector, with the input and the outputs of another family's export."""

    def __init__(self, network, layout, pixels="0..1"):
        super().__init__()
        self.network, self.layout, self.pixels = network, layout, pixels

    def forward(self, images, orig_target_sizes=None):
        if self.pixels == "uint8":
            images = images.permute(0, 3, 1, 2).float()
        if self.pixels == "imagenet":
            mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
            images = images * spread + mean
        columns = self.network(images / 255 if self.pixels in ("uint8", "0..255") else images)
        boxes, scores = columns.transpose(1, 2).split([4, len(drawn.NAMES)], -1)
        sides, corners = torch.tensor(drawn.SHAPE[::-1] * 2), torchvision.ops.box_convert(boxes, "cxcywh", "xyxy")
        best, class_ids = scores.max(-1)
        match self.layout:
            case "yolov8":
                return columns
            case "relative":
                return torch.cat([boxes / sides, scores], -1).transpose(1, 2)
            case "yolov9":
                return columns * 0.5, columns
            case "yolov6":
                return torch.cat([boxes, torch.ones_like(scores[..., :1]), scores], -1)
            case "yolo-nas":
                return corners, scores
            case "rf-detr":
                return boxes / sides, (scores + 1e-9).log() - (1 - scores + 1e-9).log()
            case "d-fine":
                return class_ids, corners / sides * orig_target_sizes.repeat(1, 2)[:, None], best


def export_tiny(tiny, path, layout="yolov8", pixels="0..1"):
    image = torch.zeros(1, *drawn.SHAPE, 3, dtype=torch.uint8) if pixels == "uint8" else torch.zeros(1, 3, *drawn.SHAPE)
    inputs = {"images": image} | ({"orig_target_sizes": torch.tensor([[1, 1]])} if layout == "d-fine" else {})
    module = Exported(tiny.network, layout, pixels).eval()
    torch.onnx.export(module, (*inputs.values(),), path, input_names=[*inputs], opset_version=17, dynamo=False)
    return path


PAIRS = {
    "yolov8n.pt": partial(checkpoint, "yolov8n"),
    "yolov8n.pt on openvino": partial(checkpoint, "yolov8n", runtime="openvino"),
    "yolov8n.onnx": partial(exported, "yolov8n"),
    "yolo11n.onnx of any shape": partial(exported, "yolo11n", dynamic=True),
    "yolov5n.onnx": partial(shared_graph, "yolov5n.onnx", 640, read_v5),
    "yolox_nano.onnx": partial(shared_graph, "yolox_nano.onnx", 416, read_yolox, fit="corner", bgr255=True),
    "yolo26": nms_free,
    "yolo26.pt": partial(nms_free, is_exported=False),
    "yolov2": partial(built, "v2", read_v2),
    "yolov3 levels": levels("logits", V3_ANCHORS, (1, 1, 1), head="yolov3"),
    "yolov4 levels": levels("logits", V4_ANCHORS, (1.2, 1.1, 1.05), head="yolov4"),
    "yolov4 levels, channels last": levels("v4 levels", V4_ANCHORS, (1.2, 1.1, 1.05), fit="centre"),
    "yolov4-tiny levels": levels("logits", V4_TINY_ANCHORS, (1.05, 1.05), head="yolov4", anchors=V4_TINY_ANCHORS),
    "yolov7 levels": levels("sigmoids", V4_ANCHORS, (2, 2, 2), squared=True, fit="centre", head="yolov7"),
    "yolov7-tiny levels": levels("anchors first", V3_ANCHORS, (2, 2, 2), True, fit="centre", head="yolov7-tiny"),
    "yolov5n levels": yolov5_levels,
    "yolov4 corners": partial(built, "v4 corners", read_v4_corners),
    "detr": detr,
    "rt-detr": rt_detr,
    "faster r-cnn": faster_rcnn,
    "own": users_own,
}
