"""Whether `scan` keeps its memory over many images, and what a 4K frame costs.

python scripts/measure_scale.py DETECTOR RUNTIME PHOTOS COUNT
"""

import itertools
import resource
import sys
import time

import cv2

from patchcanary import Guard
from patchcanary.media.sources import find_sources, load_photos
from patchcanary.scan import scan_sources


def main(detector: str, runtime: str, photos: str, count: str) -> None:
    guard, seconds = Guard.load(detector, runtime=runtime, seed=0), [0.0, 0.0, 0.0]
    sources = itertools.islice(itertools.cycle(find_sources([photos])), int(count))
    for number, _ in enumerate(scan_sources(guard, sources), 1):
        if number % 500 == 0:
            print(f"{number} images: peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB", flush=True)
    sample = load_photos([photos], lambda pixels: pixels, 20)
    for photo in sample:
        large = cv2.resize(photo.pixels, (3840, 2160))
        small = guard.detector.resize(large)
        guard(small)
        for index, (work, frame) in enumerate(((guard, large), (guard, small), (guard.detector.resize, large))):
            started = time.process_time()
            work(frame)
            seconds[index] += time.process_time() - started
    print(
        "CPU ms for a 4K frame {:.0f}, for the same already resized {:.0f}, for the resizing {:.1f}".format(
            *(1000 * spent / len(sample) for spent in seconds)
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
