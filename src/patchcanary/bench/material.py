"""What a benchmark is given: photos with their labels, masks and attacked copies, patches, cut-outs and videos."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from patchcanary.attacks.footage.walks import Cutout
from patchcanary.attacks.wearing.garment import read_clothes
from patchcanary.bench.photos.pairs import pair_up, place_in
from patchcanary.bench.plan import PER_IMAGE, SHIPPED, BenchPlan
from patchcanary.bench.precision import Truth
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.detectors.base import Detector
from patchcanary.detectors.names import COCO
from patchcanary.media.images import read_image, read_picture
from patchcanary.media.labels import LabelReader, plain_name
from patchcanary.media.photos import Photo, load_photos, spread
from patchcanary.media.sources import Source, find_sources
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, shape_of
from patchcanary.protocol.trials import CARD
from patchcanary.repair.completion import Mask
from patchcanary.repair.regions import scale_mask

CLEAN, OTHER, PICTURE = "clean", "no victim", "harmless picture"
HARMLESS = (CLEAN, OTHER, CARD, PICTURE)
"""The kinds of image that hold no attack. Each further clean set is a kind too."""

_MOST_CUTOUTS = 100
_PERSON_FROM = 64
"""A mask's pixels above this are the person, whether skin or clothes."""


class Material:
    """The `photos` at the detector's size: first the test photos, then those of each further clean set."""

    def __init__(self, plan: BenchPlan, detector: Detector, protected: Sequence[int]) -> None:
        self._detector, self._protected = detector, protected
        self.test = load_photos(plan.test, detector.resize, plan.max_photos)
        self.photos, self.clean_set_of = list(self.test), dict[int, str]()
        for name in dict.fromkeys(plan.clean):
            for photo in load_photos([name], detector.resize, plan.max_photos):
                self.clean_set_of[len(self.photos)] = as_text(f"{name} (clean set)")
                self.photos.append(photo)
        # YOLO files count COCO's classes from 0 to 79, where DETR and torchvision leave gaps.
        numbered = COCO if set(COCO) <= set(detector.class_names) else detector.class_names
        reader = LabelReader(Path(plan.labels) if plan.labels else None, numbered)
        self._labels = [
            None if it.source.is_video else reader.of(it.source.path, it.source_shape) for it in self.photos
        ]
        self.labelled = sum(labels is not None for labels in self._labels[: len(self.test)])
        if plan.labels and not self.labelled:
            raise PatchcanaryError(f"{plan.labels} has labels for none of the test photos: their names must match")
        self.paired = {
            as_text(f"{folder_name} (paired)"): pair_up(_files([folder]), _files(plan.test))
            for folder_name, folder in _named(plan.paired)
        }

    def attacked_copy(self, name: str, photo: Photo) -> tuple[Pixels, Floats] | None:
        """This photo's partner in this paired folder, if any, and the (4,) box that the photo fills in it."""
        if (path := self.paired[name].get(photo.source.path)) is None:
            return None
        pixels = self._detector.resize(source := read_image(path))
        height, width = (round(side * len(pixels) / len(source)) for side in photo.source_shape)
        if (place := place_in(pixels, photo.pixels, (height, width))) is None:
            raise PatchcanaryError(
                f"{path} has another shape than {photo.source.path}, and is not that photo between plain bars: "
                "a copy may be scaled or letterboxed, but not stretched or cropped"
            )
        return pixels, place

    def labels(self, index: int) -> list[Truth] | None:
        """A photo's labelled objects of the protected classes, in its pixels, or None if nobody labelled it."""
        if (labels := self._labels[index]) is None:
            return None
        own_names = (self._detector.class_names[class_id] for class_id in self._protected)
        names = {plain_name(name): name for name in own_names}
        frame = np.array(shape_of(self.photos[index].pixels)[::-1] * 2)
        return [(names[it.name], (it.box * frame).tolist(), it.is_crowd) for it in labels if it.name in names]


def as_text(name: object) -> str:
    """A file's name that any output can hold, even if its bytes are not text."""
    return str(name).encode(errors="replace").decode()


def read_patches(paths: Sequence[str | Path]) -> tuple[dict[str, Pixels], dict[str, list[str]]]:
    """The patches by name, and the patches in each attack's row: pooled folders first."""
    patches: dict[str, Pixels] = {}
    pools: dict[str, list[str]] = {}
    for folder_name, path in _named(paths):
        names = []
        for file in _files([ASSETS / "patches" if path == Path(SHIPPED) and not path.exists() else path]):
            is_taken = file.stem in (*patches, *HARMLESS, *PER_IMAGE)
            names.append(as_text(file if is_taken else file.stem))
            patches[names[-1]] = read_picture(file)
        if len(names) > 1:
            pools[as_text(f"{folder_name}/")] = names
    return patches, pools | {name: [name] for name in patches}


def mask_file(photo: Path) -> Path | None:
    """The mask of `images/a/b.jpg` is `masks/a/b.png`. In it, clothes are white and the rest of the person is grey."""
    photo = photo.absolute()
    images = (folder for folder in photo.parents if folder.name == "images")
    masks = (folder.with_name("masks") / photo.relative_to(folder).with_suffix(".png") for folder in images)
    return next((path for path in masks if path.is_file()), None)


def clothes_of(photo: Photo) -> Mask | None:
    """The mask of the clothes in a photo, at any resolution, if it has one."""
    return None if (path := mask_file(photo.source.path)) is None else read_clothes(path)


def read_cutouts(names: Sequence[str]) -> list[Cutout]:
    """An even sample of the people in these photos, each of which must have a mask."""
    cutouts = []
    for file in spread(_files(names), _MOST_CUTOUTS):
        if (mask := mask_file(file)) is None:
            raise PatchcanaryError(f"{file} has no mask: that of images/NAME.jpg must be masks/NAME.png")
        photo = read_image(file)
        person = scale_mask(read_image(mask).max(2) > _PERSON_FROM, shape_of(photo))
        if not person.any():
            raise PatchcanaryError(f"{mask} is all black: it must show the person in white or grey")
        cutouts.append(Cutout.of(photo, person, scale_mask(read_clothes(mask), shape_of(photo))))
    return cutouts


def video_files(names: Sequence[str]) -> list[Path]:
    """The files that these names lead to, all of which must be videos."""
    files = _files(names)
    if still := next((file for file in files if not Source(file).is_video), None):
        raise PatchcanaryError(f"{still} is not a video: --camera takes only videos")
    return files


def _files(names: Iterable[str | Path]) -> list[Path]:
    sources = find_sources(names)
    if broken := next((source for source in sources if source.error), None):
        raise PatchcanaryError(f"{broken.path}: {broken.error}")
    return [source.path for source in sources]


def _named(paths: Sequence[str | Path]) -> list[tuple[str, Path]]:
    """Each path under its last part, or in full where two end alike."""
    endings = Counter(Path(path).name for path in paths)
    return [(path.name if endings[path.name] == 1 else str(path), path) for path in map(Path, paths)]
