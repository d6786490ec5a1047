"""The test material: photos, their labels, their attacked twins, and patches."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from patchcanary.bench.cases import HARMLESS
from patchcanary.bench.plan import BenchPlan
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.scene import Scene
from patchcanary.detectors.base import Detector
from patchcanary.detectors.names import COCO
from patchcanary.evaluation.precision import Truth
from patchcanary.media.images import read_image, read_picture
from patchcanary.media.labels import LabelReader, plain_name
from patchcanary.media.photos import load_photos
from patchcanary.media.sources import find_sources
from patchcanary.ops.pixels import Pixels


class TestSet:
    __test__ = False

    def __init__(self, plan: BenchPlan, detector: Detector) -> None:
        self._detector, self.photos = detector, load_photos(plan.test, detector.resize, plan.max_photos)
        # YOLO files count COCO's classes from 0 to 79, where DETR and torchvision leave gaps.
        numbered = COCO if set(COCO) <= set(detector.class_names) else detector.class_names
        reader = LabelReader(Path(plan.labels) if plan.labels else None, numbered)
        self._labels = [
            None if it.source.is_video else reader.of(it.source.path, it.source_shape) for it in self.photos
        ]
        self.labelled = sum(labels is not None for labels in self._labels)
        if plan.labels and not self.labelled:
            raise PatchcanaryError(f"{plan.labels} has labels for none of the test photos: their names must match")
        self.paired = {f"{Path(folder).name} (paired)": self._twins(folder) for folder in plan.paired}

    def attacked(self, name: str, index: int) -> Pixels | None:
        photo = self.photos[index]
        if (path := self.paired[name].get(photo.source.path.stem)) is None:
            return None
        if (pixels := self._detector.resize(read_image(path))).shape != photo.pixels.shape:
            raise PatchcanaryError(f"{path} has another shape than {photo.source.path}: a pair must show the same view")
        return pixels

    def truth(self, index: int, clean: Scene, protected: Sequence[int]) -> list[Truth] | None:
        """The data set's labels in the scene's pixels. With none at all, the detector's own on the clean photo."""
        if not self.labelled:
            return [(it.label, [round(value, 1) for value in it.box], False) for it in clean.detections.only(protected)]
        if (labels := self._labels[index]) is None:
            return None
        names = {plain_name(name): name for name in (self._detector.class_names[class_id] for class_id in protected)}
        frame = torch.tensor(clean.shape[::-1] * 2)
        return [(names[it.name], (it.box * frame).tolist(), it.is_crowd) for it in labels if it.name in names]

    def _twins(self, folder: str) -> dict[str, Path]:
        twins: dict[str, Path] = {}
        stems = [photo.source.path.stem for photo in self.photos]
        for source in find_sources([folder]):
            stem = source.path.stem
            if source.error or stem in twins or stems.count(stem) > 1:
                raise PatchcanaryError(
                    f"{source.path}: {source.error or 'two photos have this name, so it has no one pair'}"
                )
            twins[stem] = source.path
        if not twins.keys() & set(stems):
            raise PatchcanaryError(f"no picture in {folder} is named as a test photo is")
        return twins


def read_patches(paths: Sequence[str | Path]) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The patches by name, and the patches in each attack's row: pooled folders first."""
    patches: dict[str, Tensor] = {}
    pools: dict[str, list[str]] = {}
    for path in map(Path, paths):
        names = []
        for source in find_sources([path]):
            if source.error:
                raise PatchcanaryError(f"{source.path}: {source.error}")
            taken = source.path.stem in (*patches, *HARMLESS, "per-image", "saliency")
            names.append((str(source.path) if taken else source.path.stem).encode(errors="replace").decode())
            patches[names[-1]] = read_picture(source.path)
        if len(names) > 1:
            pools[f"{path if f'{path.name}/' in pools else path.name}/"] = names
    return patches, pools | {name: [name] for name in patches}
