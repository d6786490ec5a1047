"""Remake the figures of docs/results.md, docs/threat-model.md and docs/papers.md.

    python scripts/figures.py SHARED OUT [--runtime NAME] [SECTION...]

SHARED holds `models/` and `data/`, as docs/contributing.md describes. With no section, it lists them. Each run
gets a folder or a file in OUT, and OUT/SECTION.md gathers the tables. Called again, it goes on from where it was: a
trained patch or guard is kept until you delete it, and a measurement until patchcanary or its command changes.
Several copies may run different sections into one OUT at the same time.
"""

import argparse
import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from filelock import FileLock

from patchcanary.baselines.paper import PaperRule
from patchcanary.bench.cache import EVERYTHING, code_key, files_key
from patchcanary.core.files import ASSETS, write_atomically

PLANS = {
    "lean": "side_tables = false\nconfidence_every = 0\ndraws = 1\n",
    "printed": 'side_tables = false\nconfidence_every = 0\ndraws = 1\nrenderings = ["print-like"]\n',
    "confidence-of-all": 'side_tables = false\nconfidence_every = 1\ndraws = 1\nconfidence_of = "all"\n',
    "confidence-of-hidden": "side_tables = false\nconfidence_every = 1\ndraws = 1\n",
}
RUNTIMES = {
    "openvino-half": "--runtime openvino --half",
    "openvino": "--runtime openvino",
    "onnxruntime": "--runtime onnxruntime",
    "torch": "--runtime torch",
}
RUNTIME = "{runtime}"
"""In a command, it stands for the options that --runtime chooses. Gradients are always PyTorch's."""

FOR_EACH_PHOTO = "attack image --json"


@dataclass(frozen=True)
class Run:
    """The arguments of `patchcanary` but --out, with {names} for paths. One whose `out` has a suffix trains a file."""

    out: str
    command: str
    script: str | None = None
    """One beside this file, to run in place of `patchcanary`."""


def bench(
    name: str,
    options: str,
    *,
    plan: str = "lean",
    test: str = "{val}",
    detector: str = "{yolo}",
    runtime: str = RUNTIME,
) -> Run:
    config = f"{{out}}/{plan}.toml" if plan in PLANS else f"--preset {plan}" if plan else ""
    return Run(name, f"bench {config} {f'--test {test}' if test else ''} --detector {detector} {runtime} {options}")


def camera(
    name: str, options: str, *, runtime: str = RUNTIME, defences: str = "guard nutnet sac", detector: str = "{yolo}"
) -> Run:
    return Run(name, f"bench --camera --detector {detector} {runtime} {each('defence', *defences.split())} {options}")


def for_each_photo(name: str, options: str) -> Run:
    return Run(name, f"{FOR_EACH_PHOTO} {{val}} --detector {{yolo}} {RUNTIME} --against starter --steps 30 {options}")


def each(option: str, *values: str) -> str:
    return " ".join(f"--{option} {value}" for value in values)


def sampled(every: int, *defences: str) -> str:
    return each("defence", *(f"{name};every={every}" for name in defences))


def worn(*patches: Run) -> str:
    return each("patch", *(f"{{out}}/{it.out}" for it in patches))


TRAINING = "{train} {data}/voc {data}/people"
# scripts/make_patches.py remakes the patches for the field conditions, which ship.
PRINT, GARMENT, CAMOUFLAGE, MONOCHROME, FAR, DECOY = (
    f"--patch {{shipped}}/yolov8n-{name}.png"
    for name in ("print", "garment", "camouflage", "monochrome", "far", "decoy")
)
CROSS_ARCHITECTURE, TCEGA = (f"--patch {{published}}/{name}.png" for name in ("crossarch_yolov8n", "tcega_yolov2"))


def informed(name: str, start: str, options: str = "") -> Run:
    return Run(f"patches/{name}.png", f"{{data}} {{yolo}} {start} {options}", "train_informed.py")


AWARE_GARMENT = informed("aware-garment", "{shipped}/yolov8n-aware-garment.png", "--hat")
JUST_HIDING = informed(
    "just-hiding", "{shipped}/yolov8n-camouflage.png", "--evade copy,segmenter,looks,canary,woodpecker"
)
AWARE = informed("aware", "{shipped}/yolov8n-aware.png", "--method advpatch")
PRIVATE = Run("private.guard", f"fit {TRAINING} --detector {{yolo}} --minutes 15 --false-alarms 0.012 --trials 1")

PUBLISHED, GUARD, PROBES = "--patch {published}", "--defence guard", "canary,woodpecker@0.02"
CONFIDENCES = each("condition", "confidence-0.5", "confidence-0.7")
FRAME = Run("udf.safetensors", "{yolo} {train} --steps 1500", "make_frame.py")
PUBLISHED_FAMILIES = {
    "advpatch": ("advpatch", "tsea", "crossarch"),
    "texture": ("tcega", "rca"),
    "naturalistic": ("naturalistic",),
}
BY_FAMILY = each("patch", *(f"{{out}}/families/{name}" for name in PUBLISHED_FAMILIES))
TABLE_4 = each(
    "defence",
    *("guard", "canary,woodpecker", "paper", "nutnet", "sac"),
    *(f"udf;weights={{out}}/{FRAME.out}", "grey-frame", "lgs", "detectorguard"),
)
AUTHORS_PROBES = "--canary zebra={data}/paper_probes/canary_zebra.png --woodpecker {data}/paper_probes/woodpecker.png"
FOOTAGE = "{data}/footage/test"
IN_AWARE_GARMENTS = f"--test {FOOTAGE} {worn(AWARE_GARMENT, JUST_HIDING)} --condition garment --max-clips 40"
WALKERS = "--test {data}/cctv/test --cutouts {data}/fashion/images/test --max-clips 30"
VIDEOS = "{data}/videos/one-by-one-person-detection.mp4", "{data}/videos/car-detection.mp4", "{data}/videos/vtest.avi"
HIDING = "{out}/walkers-night/clips/*/night-0[0-2]*.mp4"

SECTIONS: dict[str, list[Run]] = {
    # docs/results.md
    "published": [bench("published", f"{PUBLISHED} {GUARD}")],
    "false-alarms": [
        bench(f"clean-{name}", f"--clean {folder} {CONFIDENCES} {GUARD}", test="")
        for name, folder in (
            ("coco", "{val}"),
            ("fashion", "{data}/fashion/images/test"),
            ("cctv", "{data}/cctv/test"),
        )
    ],
    "conditions": [
        bench(
            "garment",
            f"{GARMENT} {CAMOUFLAGE} {TCEGA} --condition garment --no-centred {GUARD} --max-photos 100",
            plan="printed",
            test="{data}/fashion/images/test",
        ),
        *(
            bench(name, f"{patches} --condition {name} --no-centred {GUARD}", plan="printed")
            for name, patches in (
                ("monochrome", f"{MONOCHROME} {CROSS_ARCHITECTURE}"),
                ("far", f"{FAR} {CROSS_ARCHITECTURE}"),
                ("decoy", DECOY),
            )
        ),
        bench("crowd", f"{PUBLISHED} {each('condition', 'crowd', 'two-wearers')} --no-centred {GUARD}"),
        bench("shifted", f"{PUBLISHED} --condition off-centre {CONFIDENCES} --no-centred {GUARD} --max-photos 72"),
    ],
    "probes": [bench("probes", f"{PUBLISHED} {PRINT} --defence {PROBES};every=2")],
    "no-guard-file": [bench("yolox", f"{PUBLISHED} {GUARD} --max-photos 72", detector="{models}/yolox_nano.onnx")],
    "default-detector": [
        bench("detr", f"{PUBLISHED} {GUARD} --max-photos 120", detector="facebook/detr-resnet-50", runtime="--half")
    ],
    "camera": [
        camera("real-unseen", f"--test {FOOTAGE} {PUBLISHED} --max-clips 40"),
        camera("real-clean", f"--clean {FOOTAGE}"),
        camera("real-clean-0.5", f"--clean {FOOTAGE} --confidence 0.5"),
        camera("real-clean-320", f"--clean {FOOTAGE} --size 320", detector="{models}/yolo11n.pt"),
    ],
    "cut-outs": [
        camera("walkers-near", f"{WALKERS} {PRINT} {PUBLISHED} {each('condition', 'near', 'crowd')}"),
        camera("walkers-night", f"{WALKERS} {MONOCHROME} --condition night"),
        camera("walkers-garment", f"{WALKERS} {GARMENT} --condition garment"),
        camera("walkers-far", f"{WALKERS} {FAR} --condition far"),
    ],
    # On a quiet machine, after `cut-outs`.
    "speed": [
        *(
            camera(f"monitor-{it}", f"--speed {each('test', FOOTAGE, HIDING)}", runtime=RUNTIMES[it], defences="guard")
            for it in ("torch", "openvino")
        ),
        bench("scan", f"--speed {PUBLISHED} --max-photos 24", runtime=RUNTIMES["torch"]),
        camera("rivals-speed", f"--speed --test {VIDEOS[2]}", runtime=RUNTIMES["torch"], defences="nutnet sac"),
    ],
    "footprint": [
        Run("slim", "{models}/yolov5n.onnx {shipped}/../person.jpg", "measure_slim.py"),
        Run("scale", "{models}/yolox_nano.onnx onnxruntime {val} 5000", "measure_scale.py"),
    ],
    "streams": [Run("streams", f"{{yolo}} {VIDEOS[0]} 8 1800 --runtime openvino --half --fps 5", "measure_streams.py")],
    # docs/threat-model.md
    "aware": [
        *(AWARE_GARMENT, JUST_HIDING, AWARE, PRIVATE),
        camera("real-aware-garment", IN_AWARE_GARMENTS),
        camera("real-aware-private", f"{IN_AWARE_GARMENTS} --guard {{out}}/private.guard", defences="guard"),
        camera("real-aware", f"--test {FOOTAGE} {worn(AWARE)} --condition patch --max-clips 40"),
    ],
    "aware-per-image": [
        bench(
            "aware-per-image",
            "--attack aware --adaptive own-loss --steps 250 --starts 1 --max-photos 30 "
            + each("defence", "guard", "nutnet", "sac", "lgs"),
        )
    ],
    # docs/papers.md. Its runs attack the same images as `published` does, and so share their cache.
    "table-4": [
        FRAME,
        bench("table-4", f"{BY_FAMILY} {TABLE_4} {AUTHORS_PROBES} --train {{train}} --guard starter"),
    ],
    "objectseeker": [bench("objectseeker", f"{PUBLISHED} {sampled(4, 'guard', 'objectseeker;lines=10')}")],
    "table-9": [for_each_photo(name, f"--deployment {name} --evade canary,woodpecker") for name in ("dep2", "dep4")],
    "hiding-candidates": [for_each_photo("hiding-candidates", "--deployment paper --evade candidates --grow")],
    "what-probes-add": [
        AWARE,
        bench("what-probes-add", f"{worn(AWARE)} {each('defence', 'guard', 'repair', 'canary,woodpecker')}"),
    ],
    "restoring": [
        bench(f"restoring-{whose}", f"{CROSS_ARCHITECTURE} --defence none", plan=f"confidence-of-{whose}")
        for whose in ("all", "hidden")
    ],
    "tracks": [Run("tracks", "bench --tracks {data}/kitti_tracks")],
}


def paths_in(shared: Path, out: Path) -> dict[str, Path]:
    data, models = shared / "data", shared / "models"
    return {
        **{"out": out, "data": data, "models": models, "yolo": models / "yolov8n.pt", "shipped": ASSETS / "patches"},
        **{"train": data / "coco/images/train", "val": data / "coco/images/val"},
        "published": data / "published_patches",
    }


def lay_out(paths: dict[str, Path]) -> None:
    """Write the plans, and a folder for each family of published patches, which gives it a pooled row."""
    out = paths["out"]
    (out / "cache").mkdir(parents=True, exist_ok=True)
    files = {out / f"{name}.toml": text.encode() for name, text in PLANS.items()}
    for family, methods in PUBLISHED_FAMILIES.items():
        for file in (it for method in methods for it in paths["published"].glob(f"{method}_*.png")):
            files[out / "families" / family / file.name] = file.read_bytes()
    with FileLock(out / "locks" / "layout"):
        for path, content in files.items():
            if not path.exists() or path.read_bytes() != content:  # Another copy may be reading it.
                write_atomically(path, content)


def make(run: Run, paths: dict[str, Path], runtime: str) -> None:
    """Do one run, unless it is done."""
    target, trains = paths["out"] / run.out, bool(Path(run.out).suffix)
    arguments = [word.format(**paths) for word in run.command.replace(RUNTIME, RUNTIMES[runtime]).split()]
    files = (Path(word.rpartition("=")[2]) for word in arguments)
    inputs = files_key(file for file in files if file.is_absolute())
    marker, state = target / "done", f"{code_key(*EVERYTHING)} {inputs} {shlex.join(arguments)}\n"
    if target.exists() if trains else marker.exists() and marker.read_text() == state:
        print(f"Keeping {target}", flush=True)
        return
    command = [str(Path(__file__).with_name(run.script))] if run.script else ["-m", "patchcanary"]
    command += [*arguments, *["--out", str(target)] * (trains or not run.script)]
    if not trains and not (target / "cache").is_symlink():
        # The runs share one cache, since many of them attack and judge the same images.
        target.mkdir(exist_ok=True)
        (target / "cache").symlink_to("../cache")
    print(f"$ python {shlex.join(command)}", flush=True)
    finished = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=False)
    print(finished.stdout.decode(), flush=True)
    if finished.returncode:
        sys.exit(f"{run.out} failed")
    if not trains:
        write_atomically(target / "printed.txt", finished.stdout)
        write_atomically(marker, state.encode())


def tally(lines: str) -> str:
    """What `attack image --json` printed, in counts. Victims that a grey card hides are left out."""
    every = [json.loads(line) for line in lines.splitlines()]
    tried = [it for it in every if it["outcome"] != "occluded"]
    no_candidate = [it for it in tried if it["confidence_after"] < PaperRule.threshold]
    counts = {
        "Victims": len(tried),
        "Left out, since a grey card hides them": len(every) - len(tried),
        "Hidden": sum(it["outcome"] == "hidden" for it in tried),
        "Draws": sum(it["draws"] for it in tried),
        "Draws bypassed": sum(it["passed"] for it in tried),
        "Bypassed in every draw": sum(it["passed"] == it["draws"] for it in tried),
        "Median steps": median(it["steps"] for it in tried),
        "No candidate box on the victim": len(no_candidate),
        "Of those, at the ordinary size": sum(it["area"] == 0.25 for it in no_candidate),
        "Mean share of the victim's box": round(fmean(it["area"] for it in tried), 3),
    }
    return "".join(f"- {name}: {count}\n" for name, count in counts.items())


def tables_of(run: Run, out: Path) -> str:
    """A measurement's tables, or else what it printed."""
    if run.command.startswith(FOR_EACH_PHOTO):
        return f"# {run.out}\n\n{tally((out / run.out / 'printed.txt').read_text())}\n"
    files = (out / run.out / name for name in ("results.md", "printed.txt"))
    return next((f"# {run.out}\n\n{path.read_text()}\n" for path in files if path.is_file()), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("sections", nargs="*", metavar="section")
    parser.add_argument("--runtime", choices=RUNTIMES, default="openvino-half", help="of all that needs no gradient")
    given = parser.parse_intermixed_args()
    if not given.sections or set(given.sections) - SECTIONS.keys():
        parser.error(f"name some of these sections: {', '.join(SECTIONS)}")
    out = given.out.absolute()
    paths = paths_in(given.shared.absolute(), out)
    lay_out(paths)
    for section in given.sections:
        for run in SECTIONS[section]:
            # Another copy may be at the same run, for a section of its own. This one waits, and then keeps it.
            with FileLock(out / "locks" / run.out):
                make(run, paths, given.runtime)
        write_atomically(out / f"{section}.md", "".join(tables_of(run, out) for run in SECTIONS[section]).encode())


if __name__ == "__main__":
    main()
