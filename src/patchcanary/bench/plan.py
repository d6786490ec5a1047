"""What a benchmark is asked to do, by a preset, then a TOML file, then the command line; and the files it names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from patchcanary.attacks.footage.walks import Cutout
from patchcanary.attacks.wearing import read_clothes
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS, read_toml
from patchcanary.media.images import read_image, read_picture
from patchcanary.media.sources import MAX_PHOTOS, Source, files_in, spread
from patchcanary.ops.pixels import Pixels, shape_of
from patchcanary.repair.regions import scale_mask

PRESETS = Path(__file__).parent / "presets"
TRAINED = ("advpatch", "tcega", "torus", "naturalistic", "upc")
"""The attacks that give one patch for all photos."""
PER_IMAGE = ("per-image", "saliency")
STARTER, SHIPPED = "starter", "shipped"
"""The names of the guard file and of the patches that come with the package."""


_PATHS = ("guard", "train", "test", "clean", "labels", "patches", "paired", "woodpeckers", "tracks", "cutouts", "clips")
_QUICK = {"draws": 1, "max_photos": 40, "max_clips": 4, "minutes": 1.0, "starts": 1}
_CONFIDENCE = re.compile(r"confidence-(0\.\d*[1-9]\d*)")

_MOST_CUTOUTS = 100
_PERSON_FROM = 64
"""A mask's pixels above this are the person, whether skin or clothes."""


class BenchPlan(BaseModel, frozen=True, extra="forbid", strict=True):
    """The keys of the TOML file."""

    detectors: list[str] = []
    guard: str | None = None
    protect: list[str] = []
    train: list[str] = []
    test: list[str] = []
    clean: list[str] = []
    """Further sets of harmless photos or videos. Each gets a row of false alarms."""
    labels: str | None = None
    patches: list[str] = []
    """Pictures, or folders of them, which also get a pooled row."""
    paired: list[str] = []
    """Folders of attacked photos, named as the test photos are, with or without a suffix."""
    attacks: list[Literal["advpatch", "tcega", "torus", "naturalistic", "upc", "per-image", "saliency", "aware"]] = []
    defences: list[str] = []
    canaries: list[str] = []
    woodpeckers: list[str] = []
    tracks: str | None = None
    filler: str = "inpaint"
    areas: list[Annotated[float, Field(gt=0, le=1)]] = []
    pieces: list[Annotated[int, Field(ge=2, le=8)]] = []
    shapes: list[Literal["round", "wide", "tall"]] = []
    renderings: list[Literal["sharp", "print-like", "cloth"]] = Field(default=["sharp", "print-like"], min_length=1)
    conditions: list[str] = []
    """Field conditions, each of which is a row of its own."""
    centred: bool = True
    """Whether the main rows are run beside the conditions."""
    side_tables: bool = True
    """Whether to also test photos with no victim, cards, harmless pictures, off-centre patches and small victims."""
    confidence_every: int = Field(default=4, ge=0)
    confidence_of: Literal["hidden", "all"] = "hidden"
    """Whose mean confidence is given. The second paper counts every victim, hidden or not."""
    salient: bool = False
    """Whether to use only photos with one large object, of whatever class, which is then the victim."""
    draws: int = Field(default=3, ge=1)
    max_photos: int = Field(default=MAX_PHOTOS, ge=1)
    minutes: float = Field(default=10, gt=0, allow_inf_nan=False)
    """Minutes of training for each attack and each rival."""
    steps: int = Field(default=100, ge=1)
    """The most steps for a patch that is made for one photo."""
    starts: int = Field(default=3, ge=1, le=3)
    """Starting patches for each defence-aware attack."""
    adaptive: list[Literal["own-loss", "bpda", "search"]] = ["own-loss", "bpda", "search"]
    """The defence-aware attacks to try. If none of them applies to a defence, the first other that does is made."""
    camera: bool = False
    """Whether to run the camera protocol on the `test` videos, in place of the protocol for photos."""
    cutouts: list[str] = []
    """Photos with masks, whose people cross the videos in the field conditions."""
    clips: list[str] = []
    """Folders of clips that an earlier run made."""
    max_clips: int = Field(default=20, ge=1)
    """Successful attack clips wanted for each kind of walker in each condition."""
    max_frames: int | None = Field(default=None, ge=1)
    """A camera is timed on this many frames from the start of each video. By default, on all."""
    quick: bool = False
    seed: int = Field(default=0, ge=0)

    @property
    def has_attack(self) -> bool:
        """Whether there is an attack. With photos to `train` on and none named, an AdvPatch is trained."""
        return bool(self.patches or self.paired or self.attacks or self.train)

    @property
    def confidences(self) -> dict[str, float]:
        """The conditions that run the detector at another confidence.

        >>> BenchPlan(conditions=["far", "confidence-0.5"]).confidences
        {'confidence-0.5': 0.5}
        """
        return {match[0]: float(match[1]) for match in map(_CONFIDENCE.fullmatch, self.conditions) if match}


def preset_names() -> list[str]:
    """What `--preset` takes."""
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_plan(config: Path | None, options: dict[str, Any]) -> BenchPlan:
    """The plan of a TOML file, if there is one, with these options of the command line over it."""
    given = (_resolved(read_toml(config), config.parent) if config else {}) | options
    name = given.pop("preset", None)
    preset = {} if name is None else _read_preset(name)
    # A preset's own attacks and patches are for a user who brings none.
    if given.get("patches") or given.get("paired"):
        preset["attacks"] = [attack for attack in preset.get("attacks", []) if attack not in TRAINED]
        preset.pop("patches", None)
    quick = _QUICK if (preset | given).get("quick") else {}
    try:
        return BenchPlan.model_validate(preset | quick | given)
    except ValidationError as error:
        problem = error.errors()[0]
    unknown = f"is unknown: choose from preset, {', '.join(BenchPlan.model_fields)}"
    reason = unknown if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Input ")
    raise PatchcanaryError(f"{f'{config}: ' if config else ''}key {problem['loc'][0]!r} {reason}")


def _read_preset(name: str) -> dict[str, Any]:
    if name not in preset_names():
        raise PatchcanaryError(f"there is no preset {name!r}: choose from {', '.join(preset_names())}")
    preset = read_toml(PRESETS / f"{name}.toml")
    return _read_preset(preset["same_as"]) if "same_as" in preset else _resolved(preset, PRESETS)


def _resolved(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file's values, with paths that start from its own folder. One value may stand for a list of one."""

    def placed(key: str, value: object) -> object:
        if not isinstance(value, str) or (key, value) == ("guard", STARTER):
            return value
        label, equals, name = value.partition("=") if key == "canaries" else ("", "", value)
        path = folder / Path(name).expanduser()
        if (key, value) == ("patches", SHIPPED) and not path.exists():
            return value
        is_path = key in (*_PATHS, "canaries") or (key == "detectors" and path.exists())
        return f"{label}{equals}{path}" if is_path else value

    lists = [key for key, field in BenchPlan.model_fields.items() if isinstance(field.default, list)]
    listed = {key: [value] if key in lists and not isinstance(value, list) else value for key, value in values.items()}
    return {
        key: [placed(key, entry) for entry in value] if isinstance(value, list) else placed(key, value)
        for key, value in listed.items()
    }


def as_text(name: object) -> str:
    """A file's name as valid text for any output. Bytes that cannot be decoded become question marks."""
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


def named_paths(paths: Sequence[str]) -> list[tuple[str, Path]]:
    """Each path with a name for it: its last part, or the whole path if another ends in the same part."""
    endings = Counter(Path(path).name for path in paths)
    return [(path.name if endings[path.name] == 1 else str(path), path) for path in map(Path, paths)]
