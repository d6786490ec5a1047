"""Reading what a benchmark is given: patches, masks, cut-outs and videos."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from patchcanary.attacks.footage.walks import Cutout
from patchcanary.attacks.wearing.garment import read_clothes
from patchcanary.bench.plan import SHIPPED
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS
from patchcanary.media.images import read_image, read_picture
from patchcanary.media.sources import Source, find_sources, spread
from patchcanary.ops.pixels import Pixels, shape_of
from patchcanary.repair.regions import scale_mask

_MOST_CUTOUTS = 100
_PERSON_FROM = 64
"""A mask's pixels above this are the person, whether skin or clothes."""


def as_text(name: object) -> str:
    """A file's name that any output can hold, even if its bytes are not text."""
    return str(name).encode(errors="replace").decode()


def read_patches(paths: Sequence[str], taken: Collection[str] = ()) -> tuple[dict[str, Pixels], dict[str, list[str]]]:
    """The patches by name, and the patches in each attack's row: pooled folders first. No name is `taken`."""
    patches: dict[str, Pixels] = {}
    pools: dict[str, list[str]] = {}
    for folder_name, path in named_paths(paths):
        names = []
        for file in files_in([ASSETS / "patches" if path == Path(SHIPPED) and not path.exists() else path]):
            names.append(as_text(file if file.stem in (*patches, *taken) else file.stem))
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


def read_cutouts(names: Sequence[str]) -> list[Cutout]:
    """An even sample of the people in these photos, each of which must have a mask."""
    cutouts = []
    for file in spread(files_in(names), _MOST_CUTOUTS):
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
    files = files_in(names)
    if still := next((file for file in files if not Source(file).is_video), None):
        raise PatchcanaryError(f"{still} is not a video: --camera takes only videos")
    return files


def files_in(names: Iterable[str | Path]) -> list[Path]:
    """The files that these names lead to. Raises on one that is missing."""
    sources = find_sources(names)
    if broken := next((source for source in sources if source.error), None):
        raise PatchcanaryError(f"{broken.path}: {broken.error}")
    return [source.path for source in sources]


def named_paths(paths: Sequence[str]) -> list[tuple[str, Path]]:
    """Each path under its last part, or in full where two end alike."""
    endings = Counter(Path(path).name for path in paths)
    return [(path.name if endings[path.name] == 1 else str(path), path) for path in map(Path, paths)]
