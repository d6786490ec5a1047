"""Reading the guard files of earlier releases."""

from typing import Any

from patchcanary.guard.scoring import shipped_scoring


def migrated(header: dict[str, Any]) -> dict[str, Any]:
    """The header of format 1 or 2 as one of today's.

    The probes, the segmenter, the rate and the clean scores carry over. Those formats scored experiments that are no
    longer run, so the scoring becomes today's, and the clean scores then give only an estimate of the threshold.
    """
    if header["format"] == 1:
        suspects = {"weak_score": header["candidates"]["threshold"], "search": header["glance"] is not None}
        settings = {"suspects": suspects, "masks": {"share_of_peak": 0.5}}
        header = header | {"segmenter_size": header["segmenter"]["size"]}
    else:
        old = header["settings"]
        suspects = {name: old["suspects"][name] for name in ("weak_boxes", "weak_score", "masks", "smallest", "limit")}
        settings = {"suspects": suspects | {"search": old["suspects"]["low_resolution"]}, "masks": old["masks"]}
    detector, old_calibration = header["detector"], header["calibration"]
    clean = {"size": detector["size"], "confidence": detector["confidence"], "highest": old_calibration["clean"]}
    calibration = {name: old_calibration[name] for name in ("false_alarms", "photos", "views")}
    calibration |= {"fitted": shipped_scoring(has_copy=False), "clean": [clean], "is_estimate": True}
    return header | {"format": 3, "settings": settings, "calibration": calibration}
