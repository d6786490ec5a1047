"""What a benchmark is asked to do: a preset, then a TOML file, then the command line."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_toml
from patchcanary.media.photos import MAX_PHOTOS

PRESETS = Path(__file__).parent / "presets"
TRAINED = ("advpatch", "tcega", "torus", "naturalistic", "upc")
_PATHS = ("guard", "train", "test", "labels", "patches", "paired", "woodpeckers", "tracks")
_QUICK = {"draws": 1, "max_photos": 40, "minutes": 1.0, "starts": 1}

AttackName = Literal["advpatch", "tcega", "torus", "naturalistic", "upc", "per-image", "saliency", "aware"]


class BenchPlan(BaseModel, frozen=True, extra="forbid", strict=True):
    detectors: list[str] = []
    guard: str | None = None
    protect: list[str] = []
    train: list[str] = []
    test: list[str] = []
    labels: str | None = None
    patches: list[str] = []
    """Pictures, or folders of them, which also get a pooled row."""
    paired: list[str] = []
    """Folders of attacked photos, named as the test photos are."""
    attacks: list[AttackName] = []
    defences: list[str] = []
    canaries: list[str] = []
    woodpeckers: list[str] = []
    tracks: str | None = None
    filler: str = "inpaint"
    areas: list[Annotated[float, Field(gt=0, le=1)]] = []
    pieces: list[Annotated[int, Field(ge=2, le=8)]] = []
    shapes: list[Literal["round", "wide", "tall"]] = []
    renderings: list[Literal["sharp", "print-like", "cloth"]] = Field(default=["sharp", "print-like"], min_length=1)
    side_tables: bool = True
    """Photos with no victim, cards, harmless pictures, patches off-centre and small victims."""
    confidence_every: int = Field(default=4, ge=0)
    confidence_of: Literal["hidden", "all"] = "hidden"
    """Whose mean confidence is given. The second paper counts every victim, hidden or not."""
    salient: bool = False
    """Only photos with one large object, of whatever class, which is then the victim."""
    draws: int = Field(default=3, ge=1)
    max_photos: int = Field(default=MAX_PHOTOS, ge=1)
    minutes: float = Field(default=10, gt=0, allow_inf_nan=False)
    """Of training, for each attack and each rival."""
    steps: int = Field(default=100, ge=1)
    """The most for a patch that is made for one photo."""
    starts: int = Field(default=3, ge=1, le=3)
    """Of each defence-aware attack."""
    quick: bool = False
    seed: int = Field(default=0, ge=0)

    @property
    def detector_names(self) -> list[str | None]:
        """None stands for the default one."""
        return [*self.detectors] or [None]


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_plan(config: Path | None, options: dict[str, Any]) -> BenchPlan:
    values = (_beside(read_toml(config), config.parent) if config else {}) | options
    if (name := values.pop("preset", None)) is not None:
        if name not in preset_names():
            raise PatchcanaryError(f"there is no preset {name!r}: choose from {', '.join(preset_names())}")
        preset = read_toml(PRESETS / f"{name}.toml")
        preset = read_toml(PRESETS / f"{preset['same_as']}.toml") if "same_as" in preset else preset
        # A preset's trained attacks are for a user who brings none.
        if values.get("patches") or values.get("paired"):
            preset["attacks"] = [it for it in preset.get("attacks", []) if it not in TRAINED]
        values = preset | (_QUICK if values.get("quick") else {}) | values
    try:
        return BenchPlan.model_validate((_QUICK if values.get("quick") else {}) | values)
    except ValidationError as error:
        problem = error.errors()[0]
    unknown = f"is unknown: choose from preset, {', '.join(BenchPlan.model_fields)}"
    reason = unknown if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Input ")
    raise PatchcanaryError(f"{f'{config}: ' if config else ''}key {problem['loc'][0]!r} {reason}")


def _beside(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file's paths start from its own folder, and one value may stand for a list of one."""

    def placed(key: str, value: object) -> object:
        if not isinstance(value, str):
            return value
        label, equals, name = value.partition("=") if key == "canaries" else ("", "", value)
        path = folder / Path(name).expanduser()
        return (
            f"{label}{equals}{path}"
            if (key in (*_PATHS, "canaries") and value != "starter") or (key == "detectors" and path.exists())
            else value
        )

    lists = [key for key, field in BenchPlan.model_fields.items() if isinstance(field.default, list)]
    listed = {key: [value] if key in lists and not isinstance(value, list) else value for key, value in values.items()}
    return {
        key: [placed(key, it) for it in value] if isinstance(value, list) else placed(key, value)
        for key, value in listed.items()
    }
