"""Attacked photos that were made elsewhere: which test photo each shows, and where in it that photo lies."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patchcanary.core.errors import PatchcanaryError
from patchcanary.ops import boxes as geometry
from patchcanary.ops.boxes import Floats
from patchcanary.ops.pixels import Pixels, Shape, fitted_shape, paste, shape_of

_SUFFIX_START = re.compile(r"(?=[\W_])|(?<=\d)(?=\D)|$")
"""Where a suffix may start, so that `1` is the partner of `1_adv` and `1adv` but not of `10`."""
_ROUNDING = 1.5
"""Pixels by which a side may be off after scaling."""
_SAME_VIEW = 20
"""The most that the median pixel of an attacked copy differs from the clean photo's, out of 255."""

log = logging.getLogger(__name__)


def pair_up(attacked: Sequence[Path], test: Sequence[Path]) -> dict[Path, Path]:
    """The attacked copy of each test photo that has one. It has the photo's name, with or without a suffix.

    >>> pairs = pair_up([Path("1_adv.png"), Path("10_adv.png")], [Path("10.jpg"), Path("1.jpg")])
    >>> {photo.name: copy.name for photo, copy in pairs.items()}
    {'1.jpg': '1_adv.png', '10.jpg': '10_adv.png'}
    """
    if both := {*map(Path.resolve, attacked)} & {*map(Path.resolve, test)}:
        raise PatchcanaryError(f"{min(both)} is in both --test and --paired: keep the attacked photos apart")
    by_stem = defaultdict(list)
    for photo in test:
        by_stem[_stem(photo)].append(photo)
    readings = {file: _partners_by_suffix(file, by_stem) for file in attacked}
    # The suffix that all copies have tells whether `a_1_adv` shows `a` or `a_1`.
    shared = set.intersection(*map(set, readings.values()))
    pairs: dict[Path, Path] = {}
    for file, reading in readings.items():
        suffixes = shared or set(reading)
        partners = sorted(photo for suffix in ({""} & suffixes or suffixes) for photo in reading[suffix])
        if len(partners) > 1:
            raise PatchcanaryError(
                f"{file} could be the copy of {partners[0]} or of {partners[1]}: give them other names"
            )
        if other := pairs.get(partners[0]):
            raise PatchcanaryError(
                f"{other} and {file} are both copies of {partners[0]}: give each attack a --paired folder of its own"
            )
        pairs[partners[0]] = file
    if alone := sorted(set(test) - pairs.keys()):
        log.warning(
            "%s has no attacked copy of %d of the test photos, such as %s: they count only as clean photos",
            *(attacked[0].parent, len(alone), alone[0].name),
        )
    return pairs


def place_in(attacked: Pixels, clean: Pixels, unscaled: Shape) -> Floats | None:
    """The (4,) box that the `clean` photo fills in its letterboxed copy, or None if the copy is no such thing.

    The bars may be of any colour, and on both sides or only to the right and below. `unscaled` is the photo's shape in
    the copy's pixels if it was padded and not scaled.
    """
    frame, size = np.array(shape_of(attacked)[::-1]), np.array(shape_of(clean)[::-1])
    whole = geometry.whole(*shape_of(attacked))
    off_by = np.abs(np.subtract(fitted_shape(*shape_of(clean), frame.max()), shape_of(attacked))).max()
    scaled, padded = (size * (frame / size).min()).round(), np.array(unscaled[::-1])
    # A copy with the photo's proportions may still have bars, if they are on all sides.
    sizes = [inner for inner in (scaled, padded) if (inner <= frame).all() and (frame - inner).max() >= _ROUNDING]
    corners = ((corner, inner) for inner in sizes for corner in ((frame - inner) // 2, 0 * inner))
    places = [np.concatenate([corner, corner + inner]).astype(np.float32) for corner, inner in corners]

    def differences(place: Floats) -> Floats:
        left, top, right, bottom = place.astype(int)
        return np.abs(paste(attacked, clean, place).astype(np.float32) - attacked)[top:bottom, left:right]

    # A stretched copy fits the whole frame best.
    best = min([*places, whole], key=lambda place: differences(place).mean())
    if best is not whole and np.median(differences(best)) <= _SAME_VIEW:
        return best
    return whole if off_by < _ROUNDING else None


def _partners_by_suffix(file: Path, by_stem: dict[str, list[Path]]) -> dict[str, list[Path]]:
    stem = _stem(file)
    cuts = (match.start() for match in _SUFFIX_START.finditer(stem))
    if not (partners := {stem[cut:]: by_stem[stem[:cut]] for cut in cuts if stem[:cut] in by_stem}):
        raise PatchcanaryError(
            f"{file} has no partner: its name does not start with a test photo's. Add that photo, or remove this"
        )
    return partners


def _stem(path: Path) -> str:
    """The file's stem in one Unicode form, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", path.stem)
