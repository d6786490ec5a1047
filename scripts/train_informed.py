"""Train the strongest informed attack that we know: one that has a guard's file and real people from real cameras.

`attack train --against` does the same on photos. This also dresses the people of DATA/footage/dev in their silhouettes.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from patchcanary import Detections, Guard, Scene
from patchcanary.attacks.aware import evading, parse_parts
from patchcanary.attacks.footage.walks import TrackedWearer, clothes_on, find_wearers
from patchcanary.attacks.reusable.training import Preset, train_patch
from patchcanary.gradients.loop import Budget, Run
from patchcanary.media.images import write_image
from patchcanary.media.sources import spread
from patchcanary.ops.pixels import shape_of
from patchcanary.protocol.trials import Victim
from patchcanary.repair.regions import Mask, Region

FRAMES_OF_A_WEARER = 3


def victims_of(wearer: TrackedWearer, guard: Guard, *, hooded: bool) -> Iterator[tuple[Victim, Mask]]:
    """The wearer in a few frames, each with the mask of their clothes."""
    walk, nothing = wearer.walk(), Detections.none(guard.detector.class_names)
    for number in spread(walk.in_view[2:], FRAMES_OF_A_WEARER):
        frame, box = walk.frames[number], walk.boxes[number]
        scene = Scene(guard.detector.resize(frame), nothing, nothing, frame)
        clothes = Region(
            scene.from_source(box), clothes_on(walk.silhouettes[number], box, shape_of(frame), hooded=hooded)
        )
        yield Victim(scene, clothes.box, wearer.class_id), clothes.mask(scene.shape)


def train(guard: Guard, wearers: list[TrackedWearer], preset: Preset, minutes: float, evade: str, out: Path) -> None:
    worn = [victim for wearer in wearers for victim in victims_of(wearer, guard, hooded=preset.hat)]
    attack = preset.against(guard.detector, guard.protected)
    attack = replace(attack, objective=evading(guard, parse_parts(evade)), full_scale_from=0)
    victims, clothes = zip(*worn, strict=True)
    run = Run("Attacking", Budget(seconds=60 * minutes), preset.seed)
    write_image(out, train_patch(attack, victims, run, clothes if preset.is_garment else ()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("detector")
    parser.add_argument("start", type=Path, help="the picture to start from")
    parser.add_argument("--method", choices=("garment", "advpatch"), default="garment")
    parser.add_argument("--hat", action="store_true")
    parser.add_argument("--evade", default="all")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    guard, videos = Guard.load(given.detector, half=True), sorted(given.data.glob("footage/dev/*.mp4"))
    wearers = [wearer for video in videos for wearer in islice(find_wearers(video, guard.detector, guard.protected), 4)]
    preset = Preset(method=given.method, picture=given.start, hat=given.hat, heights=(70, 300))
    train(guard, wearers, preset, given.minutes, given.evade, given.out)


if __name__ == "__main__":
    main()
