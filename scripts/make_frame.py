"""Train UDF's defensive frame once, for `bench --defence "udf;weights=FILE.safetensors"`."""

import argparse
from pathlib import Path

import safetensors.torch

from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.bench.defences.frame_training import train_frame
from patchcanary.core.files import write_atomically
from patchcanary.core.progress import no_progress
from patchcanary.detectors import load_detector
from patchcanary.gradients.loop import Budget, Workspace
from patchcanary.media.sources import load_photos
from patchcanary.protocol.trials import look_at, victims_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    detector = load_detector(given.detector, half=True)
    people = detector.protected_ids()
    victims = victims_of(look_at(load_photos(given.photos, detector.resize), detector), people, per_scene=3)
    workspace = Workspace(given.out, (given.detector, given.photos, given.steps), 0, no_progress)
    run = workspace.run("Training the frame", Budget(steps=given.steps))
    frame = train_frame(detector, people, victims, list(shipped_patches().values()), run)
    write_atomically(given.out, safetensors.torch.save({"frame": frame.contiguous()}))
    workspace.clear()


if __name__ == "__main__":
    main()
