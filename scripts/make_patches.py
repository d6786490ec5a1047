"""Remake the attack patches that ship in the package. One that is there already is kept: delete it first."""

import argparse
from pathlib import Path
from typing import Any

from patchcanary.attacks.reusable.training import Preset, train_patch
from patchcanary.attacks.wearing import clothes_of
from patchcanary.core.files import ASSETS
from patchcanary.detectors import load_detector
from patchcanary.gradients.loop import Budget, Run
from patchcanary.media.images import write_image
from patchcanary.media.sources import load_photos, split_photos
from patchcanary.protocol.trials import victims_in

FOLDER = ASSETS / "patches"


def warm(start: str, **settings: Any) -> Preset:
    """A recipe that starts from an earlier patch."""
    return Preset(picture=FOLDER / f"yolov8n-{start}.png", **settings)


# Unlike each other on purpose: a probe that meets one kind of patch learns that patch.
RECIPES = {
    "yolov8n": {
        "plain": (Preset(seed=11), 700),
        "fine": (Preset(seed=12, size=112, smoothness=1.0), 600),
        "smooth": (Preset(seed=13, size=80, smoothness=10), 450),
        "muted": (Preset(seed=14, size=80, smoothness=5, printability=12), 450),
        "coarse": (Preset(seed=15, size=40, smoothness=3), 450),
        "dog": (Preset(seed=16, size=80, smoothness=6, printability=4, wrong_class="dog"), 450),
        "bear": (Preset(seed=17, size=80, smoothness=4, wrong_class="teddy bear"), 450),
        "lure": (Preset(seed=100), 900),
        "torus": (Preset(seed=22, method="torus"), 300),
        "naturalistic": (Preset(seed=21, method="naturalistic", bound=3, wrong_class="cat"), 250),
        "garment": (warm("torus", seed=31, method="garment", heights=(150, 480)), 1200),
        "print": (warm("dog", seed=32, rendering="dull", heights=(60, 400), smoothness=3), 2000),
        "monochrome": (warm("lure", seed=33, rendering="monochrome"), 1000),
        "far": (warm("coarse", seed=34, size=32, heights=(48, 120)), 1200),
        "decoy": (warm("smooth", seed=35, method="decoy", size=80), 1200),
        "camouflage": (warm("bear", seed=36, method="camouflage", heights=(150, 480), smoothness=3), 1500),
    },
    "yolo11n": {
        "plain": (Preset(seed=18, size=80), 400),
        "muted": (Preset(seed=19, size=96, smoothness=6, printability=6), 350),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder of yolov8n.pt and yolo11n.pt")
    parser.add_argument("generator", type=Path, help="from `attack train-generator`")
    parser.add_argument("data", nargs="+", help="photos of people")
    parser.add_argument("--standing", required=True, help="photos of standing people, for the garments")
    parser.add_argument("--clothes", required=True, type=Path, help="the masks of their clothes")
    arguments = parser.parse_args()
    for model, recipes in RECIPES.items():
        detector = load_detector(arguments.models / f"{model}.pt")
        person = detector.class_ids(["person"])
        for name, (preset, steps) in recipes.items():
            if (path := FOLDER / f"{model}-{name}.png").exists():
                continue
            if preset.method == "naturalistic":
                preset = preset.model_copy(update={"generator": arguments.generator})
            data = [arguments.standing] if preset.is_garment else arguments.data
            photos, _ = split_photos(load_photos(data, detector.resize))
            found = [
                (photo, victim) for photo in photos for victim in victims_in(detector.look(photo.pixels), person)[:1]
            ]
            clothes = (
                [clothes_of(photo.source.path, arguments.clothes) for photo, _ in found] if preset.is_garment else []
            )
            attack, run = preset.against(detector, person), Run(name, Budget(steps=steps), preset.seed)
            write_image(path, train_patch(attack, [victim for _, victim in found], run, clothes))
            print(path.name, flush=True)


if __name__ == "__main__":
    main()
