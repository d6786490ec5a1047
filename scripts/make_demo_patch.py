"""Remake the demo's patch for one detector: python scripts/make_demo_patch.py DETECTOR"""

import sys
from pathlib import Path

from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.demo.staging import DEMO_PATCHES, dress, find_person, refine
from patchcanary.detectors import load_detector
from patchcanary.gradients.loop import Budget, Run
from patchcanary.media.images import write_image
from patchcanary.ops.pixels import resize


def main(name: str) -> None:
    detector = load_detector(name)
    victim = find_person(detector)
    start = resize(shipped_patches()["yolov8n-plain"], 96, 96)
    patch = refine(detector, victim, start, Run("Refining", Budget(steps=300)), good_enough=0.15)
    write_image(DEMO_PATCHES / f"{Path(name).stem}.png", patch)
    print(dress(detector, victim, patch).scene.detections)


if __name__ == "__main__":
    main(sys.argv[1])
