"""`patchcanary scan`."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit, Option

from patchcanary.cli import options
from patchcanary.cli.options import DetectorOptions, with_detector
from patchcanary.cli.terminal import printable, tell
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.wording import clip_time, counted

if TYPE_CHECKING:
    from patchcanary.scan import Line


@with_detector
def scan(
    model: DetectorOptions,
    context: Context,
    sources: options.Sources,
    guard: options.GuardPath = None,
    checks: options.Checks = None,
    as_json: options.AsJson = False,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write annotated and repaired pictures here.")] = None,
    filler: options.FillerName = "inpaint",
    protect: options.Protect = None,
    false_alarms: options.FalseAlarms = None,
    seed: options.OptionalSeed = None,
    ray: options.RayAddress = None,
) -> None:
    """Say whether a patch is hiding something. Exits 1 if so, else 2 if anything is unchecked, else 0."""
    from patchcanary.media.sources import find_sources
    from patchcanary.scan import PictureSaver, scan_on_ray, scan_sources, unchecked

    if ray and save:
        raise PatchcanaryError("--save is not available with --ray: scan the attacked files again to save them")
    found = find_sources(sources)
    saver = PictureSaver(save) if save else None
    settings: dict[str, Any] = {"checks": checks, "protect": protect, "filler": filler}
    settings |= {"false_alarms": false_alarms, "seed": seed}
    lines: Iterable[Line]
    if all(source.error for source in found):
        lines = (unchecked(source, source.error).to_dict() for source in found)
    elif ray:
        # The guard is loaded here too, so that a mistake gives one line and not a worker's traceback. The workers are
        # told the device, because a worker that did not ask Ray for a GPU would still take any that it sees.
        device = model.load_guard(guard, **settings).detector.device
        make_guard = partial(replace(model, device=device).load_guard, guard, **settings)
        lines = scan_on_ray(make_guard, found, ray, device=device)
    else:
        lines = (verdict.to_dict() for verdict in scan_sources(model.load_guard(guard, **settings), found, saver))

    printer = _Printer(as_json)
    try:
        for line in lines:
            printer.show(line)
    finally:
        # Even if the scan breaks off, an attack that it saw decides the exit status.
        context.obj.attacked = printer.statuses["attacked"] > 0
    printer.sum_up()
    if saver and saver.failures:
        raise PatchcanaryError(f"the pictures of {counted(saver.failures, 'frame')} were not saved: {saver.last_cause}")
    raise Exit(2 if printer.statuses["unchecked"] or not printer.statuses else 0)


class _Printer:
    """Prints each verdict, as JSON or in words, and sums them up."""

    def __init__(self, as_json: bool) -> None:
        self.statuses: Counter[str] = Counter()
        self._video_starts: dict[str, float] = {}
        self._as_json, self._is_calibrated, self._frames_with_misses = as_json, True, 0

    def show(self, line: "Line") -> None:
        self.statuses[line["status"]] += 1
        self._frames_with_misses += line["status"] == "clean" and bool(line["missed"])
        self._is_calibrated &= line["calibrated"] or line["status"] == "unchecked"
        if self._as_json:
            print(json.dumps(line), flush=True)
        else:
            status, remark = line["status"].replace("attacked", "ATTACKED"), _what_happened(line)
            print(printable(f"{status:9}  {self._place(line)}" + (f": {remark}" if remark else "")), flush=True)

    def sum_up(self) -> None:
        tell(", ".join(f"{self.statuses[status]} {status}" for status in ("clean", "attacked", "unchecked")))
        if self._as_json:
            return
        if self._frames_with_misses:
            frames = counted(self._frames_with_misses, "clean frame")
            tell(f"In {frames}, a second look found something that the detector missed, with no sign of an attack.")
        if not self._is_calibrated:
            tell("Not calibrated: the false-alarm rate was not set for this detector and these settings.")
        if video := next(iter(self._video_starts), None):
            advice = f"patchcanary watch {shlex.quote(video)}"
            tell(printable(f"Each frame was judged alone. For incidents, with when and where, run: {advice}"))

    def _place(self, line: "Line") -> str:
        """The file, and in a video the time since its first frame, as a player shows it."""
        if "time" not in line:
            return f"{line['source']} frame {line['frame']}" if line["frame"] else line["source"]
        start = self._video_starts.setdefault(line["source"], line["time"])
        return f"{line['source']} at {clip_time(line['time'] - start, decimals=2)}, frame {line['frame']}"


def _what_happened(line: "Line") -> str:
    if line["status"] == "unchecked":
        return line["error"]
    remarks = []
    if line["status"] == "attacked":
        hidden = [detection for detection in line["detections"] if detection["restored"]]
        checks = ", ".join(dict.fromkeys(finding["check"] for finding in line["findings"]))
        what = f"{_objects(hidden)} {'are' if len(hidden) > 1 else 'is'}" if hidden else "something is"
        remarks.append(f"{what} hidden from the detector (score {line['score']:.2f}, by {checks})")
    if line["missed"]:
        remarks.append(f"the detector missed {_objects(line['missed'])}")
    return "; ".join(remarks)


def _objects(detections: list["Line"]) -> str:
    labels = Counter(detection["label"] for detection in detections)
    return " and ".join(counted(count, label, article=True) for label, count in labels.items())
