"""The `Detector` interface, and one adapter for each kind of model. `load_detector` chooses among them."""

from patchcanary.detectors.loading import DEFAULT_DETECTOR, load_detector

__all__ = ["DEFAULT_DETECTOR", "load_detector"]
