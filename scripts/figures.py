"""Remake the figures of docs/results.md, docs/threat-model.md and docs/papers.md.

    python scripts/figures.py SHARED OUT [SECTION...]

SHARED holds `models/` and `data/`, as docs/contributing.md describes. With no section, it lists them. Each run
gets a folder or a file in OUT, and OUT/SECTION.md gathers the tables. Called again, it goes on from where it was: a
trained patch or guard is kept until you delete it, and a measurement until patchcanary or its command changes.
"""

import argparse
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from patchcanary.bench.cache import EVERYTHING, code_key, files_key
from patchcanary.core.files import ASSETS, write_atomically

PLANS = {
    "lean": "side_tables = false\nconfidence_every = 0\ndraws = 1\n",
    "printed": 'side_tables = false\nconfidence_every = 0\ndraws = 1\nrenderings = ["print-like"]\n',
}


@dataclass(frozen=True)
class Run:
    """The arguments of `patchcanary` but --out, with {names} for paths. One whose `out` has a suffix trains a file."""

    out: str
    command: str
    script: str | None = None
    """One beside this file, to run in place of `patchcanary`."""


def patch(name: str, options: str, data: str = "{train}") -> Run:
    return Run(f"patches/{name}.png", f"attack train {data} --detector {{yolo}} {options}")


def bench(name: str, options: str, *, plan: str = "lean", test: str = "{val}", detector: str = "{yolo}") -> Run:
    config = f"{{out}}/{plan}.toml" if plan in PLANS else f"--preset {plan}" if plan else ""
    return Run(name, f"bench {config} {f'--test {test}' if test else ''} --detector {detector} {options}")


def camera(name: str, options: str) -> Run:
    return Run(name, f"bench --camera --detector {{yolo}} {options}")


def each(option: str, *values: str) -> str:
    return " ".join(f"--{option} {value}" for value in values)


def sampled(every: int, *defences: str) -> str:
    return each("defence", *(f"{name};every={every}" for name in defences))


def worn(*patches: Run) -> str:
    return each("patch", *(f"{{out}}/{it.out}" for it in patches))


TRAINING = "{train} {data}/voc {data}/people"
ADVPATCH = patch("advpatch", "--minutes 7 --seed 201", TRAINING)
GENERATOR = Run("generator.safetensors", "attack train-generator {train} --minutes 1.5")
FAMILIES = [
    patch("torus", "--method torus --minutes 2.5 --seed 202"),
    patch("naturalistic", "--method naturalistic --generator {out}/generator.safetensors --minutes 2.5 --seed 203"),
    patch("tcega", "--method tcega --minutes 3.5 --seed 204"),
    patch("upc", "--method upc --as dog --minutes 2.5 --seed 205"),
]
# scripts/make_patches.py remakes the patches for the field conditions, which ship.
PRINT, GARMENT, CAMOUFLAGE, MONOCHROME, FAR, DECOY = (
    f"--patch {{shipped}}/yolov8n-{name}.png"
    for name in ("print", "garment", "camouflage", "monochrome", "far", "decoy")
)
CROSS_ARCHITECTURE, TCEGA = (f"--patch {{published}}/{name}.png" for name in ("crossarch_yolov8n", "tcega_yolov2"))
AWARE = [
    patch(f"aware-{start}", f"--against starter --picture {{shipped}}/yolov8n-{start}.png --minutes 30 --seed 306")
    for start in ("dog", "lure", "naturalistic")
]
PRIVATE = Run("private.guard", f"fit {TRAINING} --detector {{yolo}} --minutes 5 --seed 77")

PUBLISHED, GUARD, PROBES = "--patch {published}", "--defence guard", "canary,woodpecker@0.02"
CONFIDENCES = each("condition", "confidence-0.5", "confidence-0.7")
RIVALS = each("defence", "guard", "canary,woodpecker", "sac", "lgs", "udf", "detectorguard")
RIVALS_TRAINED = "--train {train} --guard starter --minutes 8 --draws 1"
SMALL = f"{worn(ADVPATCH)} --max-photos 24 --draws 1"
WALKERS = "--test {data}/cctv/test --cutouts {data}/fashion/images/test"
VIDEOS = "{data}/videos/one-by-one-person-detection.mp4", "{data}/videos/car-detection.mp4", "{data}/videos/vtest.avi"

SECTIONS: dict[str, list[Run]] = {
    # docs/results.md
    "published": [bench("published", f"{PUBLISHED} {GUARD}")],
    "false-alarms": [
        bench(f"clean-{name}", f"--clean {folder} {CONFIDENCES} {GUARD}", test="")
        for name, folder in (
            ("coco", "{val}"),
            ("fashion", "{data}/fashion/images/test"),
            ("cctv", "{data}/cctv/test --max-photos 75"),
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
    "rivals": [bench("rivals", f"{PUBLISHED} {sampled(3, 'guard', 'sac', 'lgs', 'jpeg')}")],
    "no-guard-file": [bench("yolox", f"{PUBLISHED} {GUARD} --max-photos 72", detector="{models}/yolox_nano.onnx")],
    "default-detector": [bench("detr", f"{PUBLISHED} {GUARD} --max-photos 60", detector="facebook/detr-resnet-50")],
    "side-tables": [bench("side-tables", f"{PUBLISHED} {GUARD}", plan="")],
    "families": [ADVPATCH, GENERATOR, *FAMILIES, bench("families", f"{worn(ADVPATCH, *FAMILIES)} {GUARD}")],
    "camera": [
        camera("walkers-near", f"{WALKERS} {PRINT} {PUBLISHED} {each('condition', 'near', 'crowd')}"),
        camera("walkers-night", f"{WALKERS} {MONOCHROME} --condition night"),
        camera("walkers-garment", f"{WALKERS} {GARMENT} --condition garment"),
        camera("walkers-far", f"{WALKERS} {FAR} --condition far"),
        camera("walkers-tracked", f"{each('test', *VIDEOS)} {PRINT} {PUBLISHED} --condition near"),
        camera("false-incidents", each("clean", *VIDEOS, "{data}/cctv/test")),
    ],
    "speed": [
        run
        for runtime in ("torch", "onnxruntime", "openvino")
        for run in (
            bench(f"scan-{runtime}", f"--speed --runtime {runtime} {PUBLISHED}"),
            camera(f"monitor-{runtime}", f"--speed --runtime {runtime} {each('test', *VIDEOS)}"),
        )
    ],
    "footprint": [
        Run("slim", "{models}/yolov5n.onnx {shipped}/../person.jpg", "measure_slim.py"),
        Run("scale", "{models}/yolox_nano.onnx onnxruntime {val} 5000", "measure_scale.py"),
    ],
    "streams": [
        Run("streams", f"{{yolo}} {VIDEOS[0]} 8 1800 --kill --runtime openvino --half --fps 5", "measure_streams.py")
    ],
    # docs/threat-model.md
    "aware": [
        *(*AWARE, PRIVATE),
        bench("aware-starter", f"{worn(*AWARE)} {GUARD}"),
        bench("aware-private", f"{worn(*AWARE)} {GUARD} --guard {{out}}/private.guard"),
        camera("walkers-aware", f"{WALKERS} {worn(*AWARE)} --condition near"),
    ],
    "aware-per-image": [bench("aware-per-image", f"--attack aware {GUARD} --steps 250 --starts 1 --max-photos 20")],
    "parts": [
        bench(
            "parts",
            f"{PUBLISHED} "
            + sampled(3, "guard", "guard;without=boxes+low-resolution", "guard;without=masks", "repair", PROBES),
        )
    ],
    # docs/papers.md
    "small-presets": [
        ADVPATCH,
        *(bench(it, SMALL, plan=it) for it in ("table-2", "table-10", "blocks", "several-patches", "size-and-shape")),
        bench("table-3", f"{SMALL} --train {{data}}/people --guard starter --quick", plan="table-3"),
        bench("class-transfer", "--train {data}/voc --quick --max-photos 289", plan="class-transfer"),
        bench("restoring", "--max-photos 12 --steps 20 --draws 1", plan="restoring", detector="{models}/yolov5n.onnx"),
    ],
    "tables-4-6-7": [
        *(ADVPATCH, GENERATOR, *FAMILIES[1:]),
        bench(
            "table-4",
            f"{RIVALS} {RIVALS_TRAINED} --defence objectseeker;lines=10;every=4 --max-photos 40 "
            + worn(ADVPATCH, *FAMILIES[1:]),
            plan="table-4",
        ),
        bench(
            "table-7",
            f"{RIVALS} {RIVALS_TRAINED} --defence objectseeker;lines=10 --max-photos 10 --steps 40",
            plan="table-7",
        ),
        bench(
            "table-6",
            f"{RIVALS} --train {{data}}/voc --defence objectseeker;every=1 --quick --max-photos 120",
            plan="table-6",
        ),
    ],
    "table-9": [bench("table-9", f"{RIVALS_TRAINED} --max-photos 16 --steps 50 --starts 1", plan="table-9")],
    "hiding-candidates": [
        Run(
            "hiding-candidates",
            "attack image {val}/00000000[01]* --detector {yolo} --against starter --deployment paper "
            "--evade candidates --grow --steps 40",
        )
    ],
    "trained-rivals": [
        bench(
            "trained-rivals",
            f"{PUBLISHED} {RIVALS} {RIVALS_TRAINED} --max-photos 96 "
            + each("defence", "grey-frame", "objectseeker;lines=10;every=4"),
        ),
        Run("tracks", "bench --tracks {data}/kitti_tracks"),
    ],
}


def paths_in(shared: Path, out: Path) -> dict[str, Path]:
    data, models = shared / "data", shared / "models"
    return {
        **{"out": out, "data": data, "models": models, "yolo": models / "yolov8n.pt", "shipped": ASSETS / "patches"},
        **{"train": data / "coco/images/train", "val": data / "coco/images/val"},
        "published": data / "published_patches",
    }


def make(run: Run, paths: dict[str, Path]) -> None:
    """Do one run, unless it is done."""
    target, trains = paths["out"] / run.out, bool(Path(run.out).suffix)
    arguments = [word.format(**paths) for word in run.command.split()]
    inputs = files_key(Path(word) for word in arguments if Path(word).is_absolute())
    marker, state = target / "done", f"{code_key(EVERYTHING)} {inputs} {shlex.join(arguments)}\n"
    if target.exists() if trains else marker.exists() and marker.read_text() == state:
        print(f"Keeping {target}", flush=True)
        return
    if run.script:
        command = [str(Path(__file__).with_name(run.script)), *arguments]
    else:
        command = ["-m", "patchcanary", *arguments, "--out", str(target)]
    if not trains and not (target / "cache").is_symlink():
        # The runs share one cache, since many of them attack and judge the same images.
        for folder in (target, paths["out"] / "cache"):
            folder.mkdir(exist_ok=True)
        (target / "cache").symlink_to("../cache")
    print(f"$ python {shlex.join(command)}", flush=True)
    finished = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=False)
    print(finished.stdout.decode(), flush=True)
    if finished.returncode:
        sys.exit(f"{run.out} failed")
    if not trains:
        write_atomically(target / "printed.txt", finished.stdout)
        write_atomically(marker, state.encode())


def tables_of(run: Run, out: Path) -> str:
    """A measurement's tables, or else what it printed."""
    files = (out / run.out / name for name in ("results.md", "printed.txt"))
    return next((f"# {run.out}\n\n{path.read_text()}\n" for path in files if path.is_file()), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("sections", nargs="*", metavar="section")
    given = parser.parse_args()
    if not given.sections or set(given.sections) - SECTIONS.keys():
        parser.error(f"name some of these sections: {', '.join(SECTIONS)}")
    out = given.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    for name, text in PLANS.items():
        (out / f"{name}.toml").write_text(text)
    for section in given.sections:
        for run in SECTIONS[section]:
            make(run, paths_in(given.shared.absolute(), out))
        (out / f"{section}.md").write_text("".join(tables_of(run, out) for run in SECTIONS[section]))


if __name__ == "__main__":
    main()
