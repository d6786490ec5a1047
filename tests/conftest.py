import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from matplotlib import cbook
from PIL import Image

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", ORT_DISABLE_TELEMETRY="1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))

import tiny as drawn

from patchcanary import Guard
from patchcanary.attacks.applier import trials
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.cli import main
from patchcanary.detectors import load_detector
from patchcanary.media.images import read_image
from patchcanary.media.sources import load_photos
from patchcanary.protocol.trials import look_at, victims_of
from patchcanary.scan import scan

pytest_plugins = ["watching"]


@pytest.fixture(scope="session")
def shared():
    """Real weights and photos, which are other people's and so are not in the repository."""
    path = Path(os.environ.get("PATCHCANARY_SHARED", Path(__file__).parents[2] / "shared"))
    if not (path / "models").is_dir():
        pytest.skip("needs the YOLO weights and photos in ../shared")
    return path


@pytest.fixture(scope="session")
def tiny_folder(pytestconfig):
    """The tiny detector's `weights.pt`, a `patch.png` that hides from it, and 60 `photos/`. Made once, and kept."""
    version = hashlib.sha256(Path(drawn.__file__).read_bytes() + drawn.WEIGHTS.read_bytes()).hexdigest()[:12]
    folder = pytestconfig.cache.mkdir(f"tiny-{version}")
    with FileLock(folder / "lock"):
        if not (folder / "patch.png").exists():
            shutil.copy(drawn.WEIGHTS, folder / "weights.pt")
            (folder / "photos").mkdir(exist_ok=True)
            for seed in range(60):
                Image.fromarray(drawn.photo(seed)[0]).save(folder / "photos" / f"{seed:02}.png")
            shutil.copy(drawn.PATCH, folder / "patch.png")
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return drawn.load(tiny_folder / "weights.pt")


@pytest.fixture(scope="session")
def tiny_patch(tiny_folder):
    return read_image(tiny_folder / "patch.png")


@pytest.fixture(scope="session")
def tiny_onnx(tiny, tiny_folder):
    """The options that give the tiny detector to a command."""
    path = tiny_folder / "tiny.onnx"
    with FileLock(tiny_folder / "lock"):
        if not path.exists():
            axes = {"images": {0: "batch", 2: "height", 3: "width"}}
            example = (torch.zeros(1, 3, *drawn.SHAPE),)
            torch.onnx.export(
                tiny.network, example, path, input_names=["images"], dynamic_axes=axes, opset_version=17, dynamo=False
            )
    return ["--detector", str(path), "--names", ",".join(drawn.NAMES), "--size", str(tiny.size), "--convention", "rgb"]


@pytest.fixture(scope="session")
def seen(tiny):
    """The verdicts of `scan` on a file or a folder. Each one's `image` is what the guard was shown."""
    guard = Guard.load(tiny, seed=0)
    return lambda path: list(scan(guard, path))


@pytest.fixture(scope="session")
def yolo_path(shared):
    return shared / "models" / "yolov8n.pt"


@pytest.fixture(scope="session")
def yolo(yolo_path):
    return load_detector(yolo_path, device="cpu")


@pytest.fixture(scope="session")
def detr():
    return load_detector(device="cpu")


@pytest.fixture(scope="session")
def yolo_guard(yolo):
    return Guard.load(yolo, seed=0)


@pytest.fixture(scope="session")
def portrait():
    return read_image(Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))


@pytest.fixture(scope="session")
def victims(shared, yolo):
    """People in photos that the starter guard was neither trained nor calibrated on."""
    photos = load_photos([shared / "data" / "coco" / "images" / "val"], yolo.resize, 72)
    return victims_of(look_at(photos, yolo), yolo.class_ids(["person"]))


@pytest.fixture(scope="session")
def patch():
    return shipped_patches()["yolov8n-plain"]


@pytest.fixture(scope="session")
def hidden(yolo, victims, patch):
    """Successful attacks on YOLOv8n, as (victim, trial)."""
    tried = ((victim, trials(yolo, [victim]).of(patch)) for victim in victims)
    return [(victim, trial) for victim, trial in tried if trial.hides(victim) and trial.outcome(victim) == "hidden"]


@pytest.fixture(scope="session")
def tiny_hidden(tiny, tiny_patch):
    """Successful attacks on the tiny detector, as (clean pixels, attacked pixels, box)."""
    worn = ((pixels, drawn.wear(pixels, box, tiny_patch), box) for pixels, box in map(drawn.photo, range(100, 130)))
    return [pair for pair in worn if len(tiny.detect(pair[0]).only([0])) and not len(tiny.detect(pair[1]).only([0]))]


@pytest.fixture
def run(capsys):
    """The command line, in this process: (exit status, standard output, standard error)."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call
