"""Remake the figures of docs/results.md, docs/threat-model.md and docs/papers.md.

    python scripts/figures.py SHARED OUT SECTION... [--size SHARE] [--guard FILE] [--garment PNG] [--patch PNG]

SHARED holds `models/` and `data/`, as docs/contributing.md describes. Each section can be run alone. Each of its runs
gets a folder in OUT, and OUT/SECTION.md gathers their tables and what they cost. A stopped run goes on from its last
photo or clip, and a finished one is kept until patchcanary, its files or its settings change. All runs share their
attacked clips and the bare detector's passes. Several copies may run different sections into one OUT.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from filelock import FileLock

from patchcanary import Detector, load_detector
from patchcanary.baselines.paper import PaperRule
from patchcanary.bench.camera.run import VideoCache, read_attempts
from patchcanary.bench.defences.registry import named_defences
from patchcanary.bench.plan import BenchPlan
from patchcanary.bench.preparing import EVERYTHING, Preparation, code_key, files_key
from patchcanary.bench.report.tables import cell_text
from patchcanary.bench.results import read_results
from patchcanary.bench.run import run_bench
from patchcanary.bench.statistics import rate_columns
from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import ASSETS, write_atomically
from patchcanary.core.progress import no_progress
from patchcanary.core.verdict import Defence
from patchcanary.detectors import DEFAULT_DETECTOR
from patchcanary.media.sources import spread
from patchcanary.media.video import decode_h264
from patchcanary.ops import boxes as geometry
from patchcanary.ops.pixels import Pixels
from patchcanary.protocol.playback import GIVEN_BACK_IOU, Truth

RUNTIMES: dict[str, dict[str, Any]] = {
    "openvino-half": {"runtime": "openvino", "half": True},
    "openvino": {"runtime": "openvino"},
    "onnxruntime": {"runtime": "onnxruntime"},
    "torch": {"runtime": "torch"},
}
LEAN = {"side_tables": False, "confidence_every": 0, "draws": 1}
PHOTOS, CLIPS, FRAMES_OF_A_CLIP = 289, 40, 4
"""The full size: all the test photos, and the successful attack clips of each row."""
CONFIDENCES = ["confidence-0.5", "confidence-0.7"]
OTHER_CLASSES = ["car", "bus", "truck", "train", "dog", "cat", "horse", "sheep", "cow", "elephant", "bear", "giraffe"]
FAMILIES = {
    "advpatch": ("advpatch", "tsea", "crossarch"),
    "texture": ("tcega", "rca"),
    "naturalistic": ("naturalistic",),
}


@dataclass(frozen=True)
class Model:
    """A detector's name, and how to load it."""

    name: str
    load: Callable[[], Detector]
    settings: object


@dataclass
class Figures:
    """The material that the options choose, and the ways to measure on it. `tables` gathers a section's output."""

    options: argparse.Namespace
    tables: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.out, self.data = self.options.out, self.options.shared / "data"
        self.split = "dev" if self.options.dev else "test"
        self.train = self.data / "coco/images/train"
        self.photos = self.train if self.options.dev else self.data / "coco/images/val"
        self.fashion, self.cctv = self.data / "fashion/images" / self.split, self.data / "cctv" / self.split
        self.footage = self.sample(self.data / "footage" / self.split)
        # The published patches are for the test alone, so shipped ones stand in for them on development data.
        stand_ins = self.folder("stand-ins", [shipped(name) for name in ("print", "garment")])
        self.unseen = stand_ins if self.options.dev else self.data / "published_patches"
        self.guards = ["guard;as=starter", *(f"guard;file={file};as={file.stem}" for file in self.options.guard)]
        self.yolo = self.model("yolov8n.pt")

    def count(self, full: int) -> int:
        """This many cases at the chosen size."""
        return max(round(full * self.options.size), 1)

    def published(self, name: str) -> list[Path]:
        """The published patches whose names start so."""
        return [shipped("print")] if self.options.dev else sorted(self.unseen.glob(f"{name}_*.png"))

    def folder(self, name: str, files: list[Path]) -> Path:
        """A folder of links to these files. A benchmark gives a folder one pooled row."""
        folder = self.out / "samples" / files_key(files) / name
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            link(folder / file.name, file)
        return folder

    def sample(self, folder: Path, full: int | None = None) -> Path:
        """An even sample of the folder's files, which at full size has this many, or all."""
        files = sorted(folder.iterdir())
        return self.folder(f"{folder.parent.name}-{folder.name}", spread(files, self.count(full or len(files))))

    def model(self, file: str, **settings: Any) -> Model:
        """A file of `models/`, by default on the chosen runtime. It is loaded once, when a run needs it."""
        name = str(self.options.shared / "models" / file)
        settings = settings if "runtime" in settings else RUNTIMES[self.options.runtime] | settings
        return Model(name, partial(loaded, name, **settings), settings)

    def once(self, name: str, inputs: Any, work: Callable[[Path], str]) -> Path:
        """Do the work in the folder of this name, unless it was done with these inputs. It returns its tables."""
        folder, files = self.out / name, list[Path]()
        described = json.dumps(inputs, default=lambda path: files.append(path) or str(path))
        files += [file for file in self.options.guard if json.dumps(f"file={file};")[1:-1] in described]
        state = f"{code_key(*EVERYTHING)} {files_key(files)} {described}"
        # Another copy may be at the same run, for a section of its own. This one waits, and then keeps it.
        with FileLock(self.out / "locks" / name):
            if not (folder / "done").exists() or (folder / "done").read_text() != state:
                folder.mkdir(exist_ok=True)
                (folder / "done").unlink(missing_ok=True)
                for shared in ("cache", "clips"):
                    (self.out / shared).mkdir(exist_ok=True)
                    link(folder / shared, Path("..", shared))
                started = sum(os.times()[:4])
                tables = work(folder)
                cost = f"{sum(os.times()[:4]) - started:.0f} CPU-seconds at size {self.options.size:g}, on {self.split}"
                print(f"{name}: {cost}", flush=True)
                write_atomically(folder / "tables.md", f"# {name}\n\n{cost}.\n\n{tables}\n".encode())
                write_atomically(folder / "done", state.encode())
        self.tables.append((folder / "tables.md").read_text())
        return folder

    def bench(self, name: str, model: Model | None = None, *, speed: bool = False, **keys: Any) -> dict[str, Any]:
        """Run `bench` with these keys of its TOML file, and return its results."""
        model, keys = model or self.yolo, LEAN | {"max_photos": self.count(PHOTOS), "defences": self.guards} | keys

        def work(folder: Path) -> str:
            plan = BenchPlan.model_validate_json(json.dumps(keys | {"detectors": [model.name]}, default=str))
            run_bench(plan, lambda _: model.load(), folder, speed=speed)
            return (folder / "results.md").read_text()

        return read_results(self.once(name, [Path(model.name), model.settings, keys], work) / "results.json")

    def command(self, name: str, *arguments: object, summarise: Callable[[str], str] = str) -> Path:
        """Run Python with these arguments in the run's folder. What it prints is the result."""

        def work(folder: Path) -> str:
            command = [sys.executable, *map(str, arguments)]
            return summarise(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout)

        return self.once(name, arguments, work)

    def attacks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and the keys of each set of clips in which real people wear an attack."""
        sets = {
            "unseen": ([self.unseen], ["patch", "garment"]),
            "informed-garment": (self.options.garment, ["garment"]),
            "informed-hooded": (self.options.garment, ["hooded"]),
            "informed-patch": (self.options.patch, ["patch"]),
        }
        for name, (patches, conditions) in sets.items():
            if patches and name.startswith(self.options.only):
                keys = {"test": [self.footage], "patches": patches, "conditions": conditions}
                yield name, keys | {"camera": True, "max_clips": self.count(CLIPS)}

    def clips(self) -> Iterator[tuple[str, Path]]:
        """Each set of clips that hide from YOLOv8n, with its folder. They are made if need be."""
        for name, keys in self.attacks():
            [folder] = self.bench(f"clips-{name}", defences=["none"], **keys)["settings"]["detectors"][0]["clips"]
            self.tables.pop()  # Every table of a defence repeats how many attacks succeeded.
            yield name, Path(folder)


@cache
def loaded(name: str, **settings: Any) -> Detector:
    return load_detector(name, **settings)


def as_function(yolo: Detector) -> Detector:
    """The detector as a function that gives only its final boxes."""

    def detect(image: Pixels) -> tuple[Any, ...]:
        found = yolo.detect(image)
        return found.boxes, found.scores, found.class_ids

    function = load_detector(detect, names=yolo.class_names, size=yolo.size, confidence=yolo.confidence)
    function.name = yolo.name  # Its detections are that detector's, so the same clips hold for it.
    return function


def shipped(name: str) -> Path:
    return ASSETS / "patches" / f"yolov8n-{name}.png"


def script(name: str) -> Path:
    return Path(__file__).absolute().with_name(name)


def link(path: Path, target: Path) -> None:
    with suppress(FileExistsError):
        path.symlink_to(target)


SECTIONS: dict[str, Callable[[Figures], None]] = {}


def section(function: Callable[[Figures], None]) -> Callable[[Figures], None]:
    return SECTIONS.setdefault(function.__name__.replace("_", "-"), function)


@section
def published(figures: Figures) -> None:
    """The published patches on photos, sharp and print-like."""
    figures.bench("published", test=[figures.photos], patches=[figures.unseen])


@section
def conditions(figures: Figures) -> None:
    """The field conditions on photos. The shipped patches for them were fitted on, so each row names its patch."""
    bench, transferred = partial(figures.bench, centred=False, test=[figures.photos]), figures.published("crossarch")
    printed = partial(bench, renderings=["print-like"], max_photos=figures.count(PHOTOS // 2))
    garments = [shipped("garment"), shipped("camouflage"), *figures.published("tcega")]
    printed("garment", conditions=["garment"], patches=garments, test=[figures.fashion], max_photos=figures.count(70))
    for name in ("monochrome", "far"):
        printed(name, conditions=[name], patches=[shipped(name), *transferred])
    printed("decoy", conditions=["decoy"], patches=[shipped("decoy")])
    printed("shifted", conditions=["off-centre", *CONFIDENCES], patches=transferred)
    printed("crowd", conditions=["crowd", "two-wearers"], patches=transferred, max_photos=figures.count(PHOTOS))


@section
def false_alarms(figures: Figures) -> None:
    """False alarms on clean photos and frames, at three confidences."""
    clean = [figures.photos, figures.fashion, figures.cctv]
    figures.bench("false-alarms", clean=clean, conditions=CONFIDENCES, max_photos=figures.count(100))


@section
def clips(figures: Figures) -> None:
    """Only make the clips of real people, which the next four sections share."""
    for name, keys in figures.attacks():
        for row in figures.bench(f"clips-{name}", defences=["none"], **keys)["walkers"]:
            made = row["counts"]["attack_success"]
            is_short = made["count"] < keys["max_clips"]
            advice = ": too few, since each wearer counts once for each texture. Give more textures" * is_short
            print(f"{name}, {row['condition']}: {made['count']:.0f} clips from {made['total']} attempts{advice}")


@section
def frames(figures: Figures) -> None:
    """Four hidden frames of each clip, judged alone: with no motion and no track."""
    for name, folder in figures.clips():
        inputs = [folder, figures.yolo.settings, figures.guards]
        figures.once(f"frames-{name}", inputs, partial(frames_table, figures, folder))


def frames_table(figures: Figures, clip_folder: Path, out: Path) -> str:
    prepare = Preparation.of(BenchPlan(), figures.yolo.load(), figures.yolo.name, out, no_progress)
    guard, answers = prepare.chosen_guard(), defaultdict(list)
    for named in named_defences(figures.guards, guard, prepare):
        for file, attempt in read_attempts([clip_folder], guard.detector).items():
            if truth := attempt.truth:
                judge = partial(judge_frames, file, truth)
                played = VideoCache(file, prepare).played(named, ("frames", FRAMES_OF_A_CLIP, truth), judge)
                answers[named.label, attempt.condition] += [(attempt.scene, answer) for answer in played]
    lines = ["| Guard | Condition | Frames caught | Frames given back |", "|---|---|---|---|"]
    for (label, condition), own in answers.items():
        keys = "caught", "given_back"
        row = rate_columns(**{key: [(scene, answer[key]) for scene, answer in own] for key in keys})
        cells = (f"{row['counts'][key]['count']:.0f}, {cell_text(row, key)}" for key in keys)
        lines.append(f"| {label} | {condition} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def judge_frames(file: Path, truth: Truth, defence: Defence, detector: Detector) -> list[dict[str, bool]]:
    pictures, answers = decode_h264(file.read_bytes()), []
    for number in spread(np.flatnonzero(truth.hidden).tolist(), FRAMES_OF_A_CLIP):
        verdict = defence.judge(detector.look(pictures[number]), np.random.default_rng(number))
        wearer, found = geometry.stack([truth.boxes[number]]), verdict.detections
        alarms = geometry.stack(finding.box for finding in verdict.findings)
        given_back = geometry.stack([*found.boxes[found.restored], *verdict.missed.boxes])
        answers.append(
            {
                "caught": bool((geometry.ioa(alarms, wearer) >= 0.5).any()),
                "given_back": bool((geometry.iou(given_back, wearer) >= GIVEN_BACK_IOU).any()),
            }
        )
    return answers


@section
def camera(figures: Figures) -> None:
    """The clips, played to the starter and to each --guard."""
    for name, folder in figures.clips():
        figures.bench(f"camera-{name}", camera=True, clips=[folder])


@section
def rivals(figures: Figures) -> None:
    """The same clips and the clean footage, played to SAC and NutNet. Run `camera` first, which it reuses."""
    defences = [figures.guards[0], "sac", "nutnet"]
    for name, folder in figures.clips():
        figures.bench(f"rivals-{name}", camera=True, clips=[folder], defences=defences)
    figures.bench("rivals-clean", camera=True, clean=[figures.footage], defences=defences[1:])


@section
def final_boxes(figures: Figures) -> None:
    """The same clips and the clean footage, with YOLOv8n as a function that gives only its final boxes."""
    model = Model(figures.yolo.name, lambda: as_function(figures.yolo.load()), figures.yolo.settings)
    bench = partial(figures.bench, model=model, camera=True, defences=["guard;as=final boxes only"])
    for name, folder in figures.clips():
        bench(f"final-boxes-{name}", clips=[folder])
    bench("final-boxes-clean", clean=[figures.footage])


@section
def ssd(figures: Figures) -> None:
    """SSD MobileNet, on clips of its own and the clean footage. The informed textures were not trained against it."""
    names = str(figures.options.shared / "models/ssd_mobilenet_v1_labelmap.txt")
    model = figures.model("ssd_mobilenet_v1.tflite", runtime=None, names=names)
    for name, keys in figures.attacks():
        figures.bench(f"ssd-{name}", model, defences=["guard"], **keys)
    figures.bench("ssd-clean", model, camera=True, clean=[figures.footage], defences=["guard"])


@section
def false_incidents(figures: Figures) -> None:
    """All the clean footage: YOLOv8n, the same at a confidence of 0.5, and YOLO11n at 320 with its starter."""
    bench = partial(figures.bench, camera=True, clean=[figures.footage])
    bench("clean")
    bench("clean-0.5", figures.model("yolov8n.pt", confidence=0.5))
    bench("clean-320", figures.model("yolo11n.pt", size=320), defences=figures.guards[:1])


@section
def other_class(figures: Figures) -> None:
    """Vehicles and animals on photos, each in a patch of its own. No starter serves them: see --class-guard."""
    file = figures.options.class_guard
    keys = {"guard": file} if file else {"protect": OTHER_CLASSES}
    keys |= {"attacks": ["per-image"], "steps": 30, "renderings": ["sharp"], "defences": ["guard"]}
    figures.bench("other-class", test=[figures.photos], patches=figures.published("crossarch"), **keys)


@section
def speed(figures: Figures) -> None:
    """The starter against a hand-written loop, on photos, footage and attacked clips. It needs a quiet machine."""
    footage, (_, folder) = figures.sample(figures.data / "footage" / figures.split, 9), next(figures.clips())
    hiding = figures.folder("hiding", spread(sorted(folder.glob("*.mp4")), figures.count(3)))
    for runtime in figures.options.timed or ("torch", "openvino", "onnxruntime"):
        model = figures.model("yolov8n.pt", **RUNTIMES[runtime])
        bench = partial(figures.bench, model=model, speed=True, defences=figures.guards[:1])
        bench(f"speed-camera-{runtime}", camera=True, test=[footage, hiding], max_frames=48)
        patches = figures.published("crossarch")
        bench(f"speed-photos-{runtime}", test=[figures.photos], patches=patches, max_photos=figures.count(16))


@section
def cut_outs(figures: Figures) -> None:
    """Cut-outs that cross real scenes in the field conditions."""
    keys = {"camera": True, "test": [figures.cctv], "cutouts": [figures.fashion], "max_clips": figures.count(30)}
    worn = {"near": "print", "crowd": "print", "night": "monochrome", "garment": "garment", "far": "far"}
    for condition, patch in worn.items():
        figures.bench(f"cut-outs-{condition}", conditions=[condition], patches=[shipped(patch)], **keys)


@section
def other_detectors(figures: Figures) -> None:
    """The published patches on YOLOX, which has no guard file, and on YOLO11n and DETR with their starters."""
    keys = {"test": [figures.photos], "patches": [figures.unseen], "defences": ["guard"]}
    figures.bench("yolox", figures.model("yolox_nano.onnx"), max_photos=figures.count(72), **keys)
    figures.bench("yolo11n", figures.model("yolo11n.pt"), **keys)
    detr = Model(DEFAULT_DETECTOR, partial(loaded, DEFAULT_DETECTOR, half=True), "half")
    figures.bench("detr", detr, max_photos=figures.count(120), **keys)


@section
def footprint(figures: Figures) -> None:
    """The slim package's size, and memory over many photos."""
    models = figures.options.shared / "models"
    figures.command("slim", script("measure_slim.py"), models / "yolov5n.onnx", ASSETS / "person.jpg")
    scale = models / "yolox_nano.onnx", "onnxruntime", figures.photos, figures.count(5000)
    figures.command("scale", script("measure_scale.py"), *scale)


@section
def streams(figures: Figures) -> None:
    """Eight live streams of the footage for half an hour. It needs a quiet machine."""
    cameras = figures.data / "footage" / figures.split, 8, figures.count(1800)
    figures.command(
        "streams", script("measure_streams.py"), figures.yolo.name, *cameras, "--runtime", "openvino", "--half"
    )


@section
def aware_per_image(figures: Figures) -> None:
    """A patch for each photo, made against each guard."""
    keys = {"attacks": ["aware"], "adaptive": ["own-loss"], "steps": 100, "starts": 1}
    figures.bench("aware-per-image", test=[figures.photos], max_photos=figures.count(30), **keys)


@section
def probes(figures: Figures) -> None:
    """The guard, its probes alone, and the rest alone, on the published patches and each informed --patch."""
    defences = ["guard", "repair", "canary,woodpecker", "canary,woodpecker@0.02"]
    figures.bench("probes", test=[figures.photos], patches=[figures.unseen, *figures.options.patch], defences=defences)


@section
def table_4(figures: Figures) -> None:
    """The first paper's Table IV: every rival on the published patches."""
    training = figures.yolo.name, figures.train, "--steps", figures.count(1500), "--out", "udf.safetensors"
    frame = figures.command("udf", script("make_frame.py"), *training) / "udf.safetensors"
    rivals = "nutnet", "sac", f"udf;weights={frame};as=udf", "grey-frame", "lgs", "detectorguard"
    figures.bench(
        "table-4",
        guard="starter",
        train=[figures.data / "voc" if figures.options.dev else figures.train],
        test=[figures.photos],
        patches=[
            figures.folder(family, [file for method in methods for file in figures.published(method)])
            for family, methods in FAMILIES.items()
        ],
        defences=["guard", "canary,woodpecker", "paper", *rivals],
        minutes=10 * figures.options.size,
        canaries=[f"zebra={figures.data}/paper_probes/canary_zebra.png"],
        woodpeckers=[figures.data / "paper_probes/woodpecker.png"],
    )


@section
def objectseeker(figures: Figures) -> None:
    """ObjectSeeker with 10 lines, on every fourth photo."""
    defences = ["guard;every=4", "objectseeker;lines=10;every=4"]
    figures.bench("objectseeker", test=[figures.photos], patches=[figures.unseen], defences=defences)


@section
def table_9(figures: Figures) -> None:
    """The first paper's Table IX: adaptive attacks on its two random deployments."""
    for name in ("dep2", "dep4"):
        attack_each_photo(figures, name, "--deployment", name, "--evade", "canary,woodpecker")


@section
def hiding_candidates(figures: Figures) -> None:
    """The first paper's section 4.9: a patch that grows until it leaves no candidate box."""
    attack_each_photo(figures, "hiding-candidates", "--deployment", "paper", "--evade", "candidates", "--grow")


def attack_each_photo(figures: Figures, name: str, *options: str) -> None:
    target = figures.sample(figures.photos), "--detector", figures.yolo.name, "--against", "starter"
    command = "-m", "patchcanary", "attack", "image", *target, "--json", "--steps", 30, "--out", "attacked"
    figures.command(name, *command, *options, summarise=tally)


def tally(lines: str) -> str:
    """What `attack image --json` printed, in counts. Victims that a grey card hides are left out."""
    victims = [json.loads(line) for line in lines.splitlines()]
    tried = [victim for victim in victims if victim["outcome"] != "occluded"]
    no_candidate = [victim for victim in tried if victim["confidence_after"] < PaperRule.threshold]
    counts = {
        "Victims": len(tried),
        "Left out, since a grey card hides them": len(victims) - len(tried),
        "Hidden": sum(victim["outcome"] == "hidden" for victim in tried),
        "Draws": sum(victim["draws"] for victim in tried),
        "Draws bypassed": sum(victim["passed"] for victim in tried),
        "Bypassed in every draw": sum(victim["passed"] == victim["draws"] for victim in tried),
        "Median steps": tried and median(victim["steps"] for victim in tried),
        "No candidate box on the victim": len(no_candidate),
        "Of those, at the ordinary size": sum(victim["area"] == 0.25 for victim in no_candidate),
        "Mean share of the victim's box": tried and round(fmean(victim["area"] for victim in tried), 3),
    }
    return "".join(f"- {name}: {count}\n" for name, count in counts.items())


@section
def restoring(figures: Figures) -> None:
    """The second paper's Table I: the victim's confidence after each way of removing the patch."""
    keys = {"test": [figures.photos], "patches": figures.published("crossarch"), "defences": ["none"]}
    for whose in ("all", "hidden"):
        figures.bench(f"restoring-{whose}", confidence_every=1, confidence_of=whose, **keys)


@section
def tracks(figures: Figures) -> None:
    """PercepGuard on KITTI's tracks."""
    figures.bench("tracks", tracks=figures.data / "kitti_tracks", quick=figures.options.size < 1)


def parse_options() -> argparse.Namespace:
    listing = "".join(f"\n  {name:18} {function.__doc__}" for name, function in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"sections:{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def existing(name: str) -> Path:
        return Path(name).resolve() if Path(name).exists() else parser.error(f"{name} does not exist")

    add, add_files = parser.add_argument, partial(parser.add_argument, type=existing, action="append", default=[])
    add("shared", type=existing)
    add("out", type=lambda name: Path(name).resolve())
    add("sections", nargs="+", choices=SECTIONS, metavar="section")
    add("--size", type=float, default=1, metavar="SHARE", help="of each section's photos, videos and clips; 1 is all")
    add("--dev", action="store_true", help="use development data, with shipped patches for the published ones")
    add("--runtime", choices=RUNTIMES, default="openvino-half", help="for all that needs no gradient")
    add("--timed", choices=RUNTIMES, action="append", help="a runtime for `speed`; by default all three in float32")
    add("--only", default="", choices=("", "unseen", "informed"), help="leave out the other clips")
    add_files("--guard", metavar="FILE", help="a guard for YOLOv8n, to measure beside the starter; repeatable")
    add_files("--garment", metavar="PNG", help="an informed garment, as train_informed.py makes; repeatable")
    add_files("--patch", metavar="PNG", help="an informed patch; repeatable")
    add("--class-guard", type=existing, metavar="FILE", help="for `other-class`, which then takes this guard's classes")
    options = parser.parse_intermixed_args()
    if not 0 < options.size <= 1:
        parser.error("--size must be above 0 and at most 1")
    if options.only == "informed" and not (options.garment or options.patch):
        parser.error("--only informed needs a --garment or a --patch")
    return options


def main() -> None:
    options = parse_options()
    logging.basicConfig(format="%(message)s")
    for name in options.sections:
        SECTIONS[name](figures := Figures(options))
        write_atomically(path := options.out / f"{name}.md", "".join(figures.tables).encode())
        print(f"Wrote {path}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except PatchcanaryError as error:
        sys.exit(str(error))
