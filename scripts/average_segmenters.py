"""Mix the weights of two segmenters: python scripts/average_segmenters.py EARLIER LATER SHARE_OF_LATER OUT

LATER must have been trained on from EARLIER. The mean keeps much of what either learned: training for garments and
monochrome made the segmenter miss patches that look like pictures.
"""

import sys
from pathlib import Path

from patchcanary.repair.segmenter import SegmenterWeights


def main(earlier: str, later: str, share: str, out: str) -> None:
    old, new = SegmenterWeights.load(Path(earlier)), SegmenterWeights.load(Path(later))
    weight = float(share)
    mixed = {
        name: (weight * values.astype(float) + (1 - weight) * old.arrays[name].astype(float)).astype(values.dtype)
        for name, values in new.arrays.items()
    }
    SegmenterWeights(mixed, new.size).save(Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
