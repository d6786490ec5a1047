"""Remake the attack patches that ship in the package: python scripts/make_patches.py MODELS GENERATOR DATA..."""

import sys
from pathlib import Path

from patchcanary.attacks.presets import Preset
from patchcanary.attacks.training import train_patch
from patchcanary.core.files import ASSETS
from patchcanary.detectors import load_detector
from patchcanary.media.images import write_image
from patchcanary.media.photos import load_photos, look_at, split_photos
from patchcanary.training.loop import Budget, Run
from patchcanary.training.tensors import to_pixels
from patchcanary.training.victims import victims_of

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
    },
    "yolo11n": {
        "plain": (Preset(seed=18, size=80), 400),
        "muted": (Preset(seed=19, size=96, smoothness=6, printability=6), 350),
    },
}


def main(models: str, generator: str, *data: str) -> None:
    for model, recipes in RECIPES.items():
        detector = load_detector(Path(models, f"{model}.pt"))
        person = detector.class_ids(["person"])
        training, _ = split_photos(load_photos(data, detector.resize))
        victims = victims_of(look_at(training, detector), person, per_scene=3)
        for name, (settings, steps) in recipes.items():
            path = ASSETS / "patches" / f"{model}-{name}.png"
            if not path.exists():
                if settings.method == "naturalistic":
                    settings = settings.model_copy(update={"generator": Path(generator)})
                run = Run(name, Budget(steps=steps), settings.seed)
                write_image(path, to_pixels(train_patch(settings.against(detector, person), victims, run)))
                print(path.name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
