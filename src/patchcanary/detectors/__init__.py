"""One small adapter per model family."""

from patchcanary.detectors.loading import DEFAULT_DETECTOR, load_detector

__all__ = ["DEFAULT_DETECTOR", "load_detector"]
