"""A guard on single frames of attacked clips: python scripts/measure_frames.py DETECTOR GUARD CLIPS...

GUARD is a file or `starter`, and each of CLIPS a folder that `bench --camera` made. Four hidden frames of each clip are
judged alone, with no motion and no track.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from patchcanary import Guard
from patchcanary.bench.camera.clips import ClipIndex
from patchcanary.media.clips import decode_h264
from patchcanary.media.photos import spread
from patchcanary.ops import boxes as geometry
from patchcanary.protocol.playback import GIVEN_BACK_IOU

FRAMES_OF_A_CLIP = 4


def main(detector: str, guard_file: str, *folders: str) -> None:
    guard, counts = Guard.load(detector, guard_file, runtime="onnxruntime", seed=0), defaultdict[str, Counter](Counter)
    for folder in map(Path, folders):
        for name, attempt in ClipIndex.read(folder).attempts.items():
            if not (truth := attempt.truth):
                continue
            frames = decode_h264((folder / f"{name}.mp4").read_bytes())
            for number in spread(np.flatnonzero(truth.hidden).tolist(), FRAMES_OF_A_CLIP):
                verdict, wearer = guard(frames[number]), geometry.stack([truth.boxes[number]])
                findings = geometry.stack(finding.box for finding in verdict.findings)
                reported = (verdict.detections + verdict.missed).only(guard.protected).boxes
                is_caught = bool((geometry.ioa(findings, wearer) >= 0.5).any())
                is_back = bool((geometry.iou(reported, wearer) >= GIVEN_BACK_IOU).any())
                for row in ("all", attempt.condition, f"{attempt.condition} {attempt.patch}"):
                    counts[row].update(frames=1, caught=int(is_caught), given_back=int(is_back))
    print(json.dumps(dict(sorted(counts.items())), indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
