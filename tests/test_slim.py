"""The slim package. `make test` installs it in an environment of its own, and names its Python in SLIM_PYTHON.

Without that, these tests run this environment's Python with the full package's libraries hidden.
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import cv2
import pytest
import tiny as drawn
from references import export_yolo

ROOT = Path(__file__).parents[1]
LEFT_OUT = ["torch", "torchvision", "transformers", "timm", "scipy", "matplotlib", "joblib", "yaml", "array_api_compat"]


def in_slim(code, *arguments, folder):
    python = os.environ.get("SLIM_PYTHON")
    hiding = "" if python else f"sys.modules.update(dict.fromkeys({LEFT_OUT}))"
    command = [python, "-I"] if python else [sys.executable]
    command += ["-c", f"import sys\n{hiding}\n{code}", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.fixture
def command(tmp_path):
    return lambda *words: in_slim("from patchcanary.cli import main; main(sys.argv[1:])", *words, folder=tmp_path)


def test_scan_gives_the_full_packages_verdicts(command, run, tiny_onnx, tiny_patch, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, pixels in (("a.jpg", drawn.photo(0)[0]), ("b.png", drawn.wear(*drawn.photo(1), tiny_patch))):
        cv2.imwrite(tmp_path / "photos" / name, pixels[..., ::-1])
    words = "scan", tmp_path / "photos", "--json", "--seed", 0, *tiny_onnx
    slim = command(*words, "--save", "saved")
    found, wanted = ([json.loads(line) for line in text.splitlines()] for text in (slim.stdout, run(*words)[1]))
    assert [line["status"] for line in found] == [line["status"] for line in wanted] == ["clean", "attacked"], (
        slim.stderr
    )
    assert [line["score"] for line in found] == pytest.approx([line["score"] for line in wanted], abs=0.01)
    assert list((tmp_path / "saved").iterdir())


def test_watch_reports_an_incident(command, tiny_onnx, tiny_patch, tmp_path):
    video = cv2.VideoWriter(tmp_path / "clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 5, drawn.SHAPE[::-1])
    for pixels in [drawn.photo(1)[0]] * 5 + [drawn.wear(*drawn.photo(1), tiny_patch)] * 15:
        video.write(pixels[..., ::-1].copy())
    video.release()
    slim = command("watch", "clip.avi", "--json", "--seed", 0, *tiny_onnx)
    assert "incident_started" in slim.stdout, slim.stderr


def test_a_function_is_guarded(tiny_onnx, tiny_patch, tmp_path):
    cv2.imwrite(tmp_path / "a.png", drawn.wear(*drawn.photo(1), tiny_patch)[..., ::-1])
    code = (
        "from patchcanary import Guard, load_detector\n"
        "model = load_detector(sys.argv[1], names='person,zebra,ball', size=256, convention='rgb')\n"
        "def detect(image): found = model.detect(image); return found.boxes, found.scores, found.class_ids\n"
        "print(Guard.load(load_detector(detect, names=model.class_names, size=256), seed=0)('a.png').status)"
    )
    slim = in_slim(code, tiny_onnx[1], folder=tmp_path)
    assert slim.stdout.split() == ["attacked"], slim.stderr


def test_a_format_1_guard_serves_a_monitor(yolo_path, portrait, tmp_path):
    cv2.imwrite(tmp_path / "a.png", portrait[..., ::-1])
    code = (
        "from patchcanary import Guard, Monitor\n"
        "verdict = Monitor(Guard.load(*sys.argv[1:], seed=0)).update('a.png', camera='door').verdict\n"
        "print(verdict.status, verdict.detections[0].label, *verdict.checks)"
    )
    model = export_yolo(yolo_path, tmp_path, dynamic=True)
    slim = in_slim(code, model, ROOT / "tests" / "stored" / "guard-1.guard", folder=tmp_path)
    assert slim.stdout.split() == ["clean", "person", "canary", "woodpecker", "repair"], slim.stderr


@pytest.mark.parametrize(
    "words",
    [
        ("demo",),
        ("fit", "a.png", "--out", "a.guard"),
        ("scan", "a.png"),
        ("scan", "a.png", "--detector", "a.pt"),
        ("scan", "a.png", "--detector", "a.onnx", "--runtime", "torch"),
    ],
)
def test_what_needs_the_full_package_says_so_in_one_line(command, tmp_path, words):
    cv2.imwrite(tmp_path / "a.png", drawn.photo(0)[0])
    for name in ("a.pt", "a.onnx"):
        (tmp_path / name).touch()
    slim = command(*words)
    [line] = slim.stderr.splitlines()
    assert slim.returncode == 2
    assert "install the full package" in line


@pytest.mark.parametrize("mistake", [("--detector", "no.onnx"), ("--head", "yolo"), ("--size", 5), ("--guard", "no")])
def test_a_mistake_is_reported_before_a_model_library_is_imported(tiny_onnx, tiny_folder, tmp_path, mistake):
    code = (
        "import atexit; from patchcanary.cli import main\n"
        "atexit.register(lambda: print(*filter(sys.modules.get, ('onnx', 'onnxruntime', 'openvino'))))\n"
        "main(sys.argv[1:])"
    )
    slim = in_slim(code, "scan", tiny_folder / "photos", *tiny_onnx, *mistake, folder=tmp_path)
    assert (slim.returncode, slim.stdout.strip(), slim.stderr[:6]) == (2, "", "error:")


def test_both_packages_ask_for_the_same_releases():
    full, slim = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, ROOT / "slim"))
    assert all(full[key] == slim[key] for key in ("version", "requires-python", "scripts"))
    assert set(slim["dependencies"]) <= set(full["dependencies"])
    for name, wanted in slim["optional-dependencies"].items():
        extra = {package for package in full["optional-dependencies"][name] if not package.startswith("patchcanary")}
        assert extra <= set(wanted) <= {*full["dependencies"], *extra}
