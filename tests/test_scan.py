import errno
import importlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny as drawn
from clips import write_video
from PIL import Image

from patchcanary import Guard, load_detector
from patchcanary.cli import options
from patchcanary.detectors import DEFAULT_DETECTOR
from patchcanary.media.sources import find_sources
from patchcanary.scan import scan, scan_on_ray

_WITHOUT_MODEL_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnxruntime", "onnx", "openvino", "transformers", "ultralytics"]))
from patchcanary.cli import main
for arguments in {!r}:
    try:
        main(arguments)
    except SystemExit as stop:
        print("status", stop.code, flush=True)
"""


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def command(*arguments):
    return [sys.executable, "-m", "patchcanary", "scan", *map(str, arguments)]


@pytest.fixture(scope="module")
def pair(tiny, tiny_patch):
    """A clean picture, and the same under an attack that the guard is sure of."""
    guard = Guard.load(tiny, seed=0)
    pairs = [(pixels, drawn.wear(pixels, box, tiny_patch)) for pixels, box in map(drawn.photo, range(12))]
    return max(pairs, key=lambda pair: guard(pair[1]).score - guard(pair[0]).score)


@pytest.fixture
def folder(tmp_path, pair):
    for name, pixels in zip(("clean", "attacked"), pair, strict=True):
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "in" / name / "é 1.png")
    return tmp_path / "in"


@pytest.fixture
def scanning(run, tiny_onnx):
    return lambda *arguments: run("scan", *tiny_onnx, "--seed", 0, *arguments)


def test_json_lines_and_exit_statuses(scanning, folder):
    (folder / "bad.jpg").write_text("not a picture")
    status, output, errors = scanning(folder, "--json")
    bad, attacked, clean = lines(output)
    assert (status, errors.splitlines()[-1]) == (1, "1 clean, 1 attacked, 1 unchecked")
    assert (bad["status"], bad["score"], bool(bad["error"])) == ("unchecked", None, True)
    assert clean["score"] < 0.5 < attacked["score"]
    assert [found["label"] for found in attacked["detections"] if found["restored"]] == ["person"]
    assert scanning(folder / "clean")[0] == 0
    assert scanning(folder / "clean", folder / "absent")[0] == 2


def test_a_videos_lines_give_the_time_and_say_what_happened(scanning, pair, tmp_path):
    def lossless(stream):
        stream.pix_fmt = "bgr0"

    video = write_video(tmp_path / "a b.mkv", pair, [5000, 66_700], codec="ffv1", prepare=lossless)
    status, output, errors = scanning(video)
    clean, attacked = output.splitlines()
    assert (status, clean) == (1, f"clean      {video} at 0:00.00, frame 0")
    assert attacked.startswith(f"ATTACKED   {video} at 1:01.70, frame 1: a person is hidden from the detector (")
    assert f"patchcanary watch '{video}'" in errors
    assert "Not calibrated" in errors
    assert [line["time"] for line in lines(scanning(video, "--json")[1])] == [5, 66.7]


def test_the_users_confidence_and_size_are_the_ones_guarded(scanning, folder):
    def people(*arguments):
        [line] = lines(scanning(folder / "clean", "--json", *arguments)[1])
        return [found for found in line["detections"] if not found["restored"] and found["label"] == "person"]

    [usual] = people()
    assert people("--size", 224) not in ([usual], [])
    assert people("--confidence", (usual["score"] + 1) / 2) == []


def test_save_keeps_inputs_and_namesakes(scanning, folder):
    before = (folder / "clean" / "é 1.png").read_bytes()
    for _ in range(2):
        scanning(folder / "attacked", folder / "clean" / "é 1.png", "--save", folder / "clean")
    endings = ".attacked.jpg", ".clean.jpg", ".repaired.png"
    expected = {f"é 1{number}{ending}" for number in ("", "-2") for ending in endings}
    assert {path.name for path in (folder / "clean").iterdir()} == expected | {"é 1.png"}
    assert (folder / "clean" / "é 1.png").read_bytes() == before


def test_scans_at_the_same_time_do_not_overwrite_each_other(tiny, folder, tmp_path, monkeypatch):
    # Each one waits, with its name chosen and nothing written, until the other has come as far.
    barrier, save = threading.Barrier(2, timeout=60), Image.Image.save
    monkeypatch.setattr(Image.Image, "save", lambda *args, **kwargs: (barrier.wait(), save(*args, **kwargs)))
    guards = [Guard.load(tiny, seed=0) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda guard: list(scan(guard, folder / "clean", save=tmp_path / "out")), guards))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["é 1-2.clean.jpg", "é 1.clean.jpg"]


@pytest.mark.parametrize(
    ("target", "error", "cause"),
    [
        ("os.fsync", OSError(errno.ENOSPC, "No space left on device"), "the disk is full"),
        ("patchcanary.Verdict.plot", MemoryError(), "out of memory"),
    ],
)
def test_a_failure_to_save_costs_no_verdict_and_fails(scanning, folder, tmp_path, monkeypatch, target, error, cause):
    def fail(*_):
        raise error

    monkeypatch.setattr(target, fail)
    status, output, errors = scanning(folder / "clean", "--save", tmp_path / "out", "--json")
    assert (status, [line["status"] for line in lines(output)]) == (2, ["clean"])
    assert f"were not saved: {cause}" in errors
    assert not list((tmp_path / "out").iterdir())
    status, output, _ = scanning(folder, "--save", tmp_path / "out", "--json")
    assert (status, [line["status"] for line in lines(output)]) == (1, ["attacked", "clean"])


def test_a_name_that_the_console_cannot_encode_does_not_end_the_scan(tiny_onnx, folder):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command(folder, *tiny_onnx, "--seed", 0), capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout.count(r"\xe9 1.png")) == (1, 2)


def test_results_that_cannot_be_written_fail_the_scan(tiny_onnx, folder):
    arguments = command(folder / "clean", *tiny_onnx, "--seed", 0)
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("error: the disk is full")
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run(arguments, stdout=writer, stderr=writer).returncode == 2
    os.close(writer)


def test_a_file_name_cannot_forge_a_line(scanning, tmp_path):
    (tmp_path / "a\nclean \x1b[2J.jpg").touch()
    [line] = scanning(tmp_path)[1].splitlines()
    assert line.endswith(r"a\nclean \x1b[2J.jpg: the file is empty")


def test_mistakes_are_reported_with_no_model_library(tiny_onnx, folder):
    scan_folder = ["scan", str(folder), *tiny_onnx]
    expected = {
        "there is no check": [*scan_folder, "--checks", "parrot"],
        "there is no filler": [*scan_folder, "--filler", "putty"],
        "absent.guard": [*scan_folder, "--guard", "absent.guard"],
        "the confidence must": [*scan_folder, "--confidence", "25"],
        "absent.onnx does not exist": ["scan", str(folder), "--detector", "absent.onnx"],
        "cannot make the folder": [*scan_folder, "--save", str(folder / "clean" / "é 1.png")],
        "absent.jpg: no such file": ["scan", "absent.jpg", *tiny_onnx],
        "`patchcanary demo` needs PyTorch": ["demo"],
        "`patchcanary selftest` needs PyTorch": ["selftest", "a.mp4"],
        "`patchcanary fit` needs PyTorch": ["fit", "photos", "--out", "a.guard"],
        "`patchcanary attack train` needs PyTorch": ["attack", "train", "photos", "--out", "a.png"],
    }
    code = _WITHOUT_MODEL_LIBRARIES.format(list(expected.values()))
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    for advice, answer in zip(expected, done.stdout.split("status 2\n")[:-1], strict=True):
        assert advice in answer.splitlines()[0]
    assert options.DEFAULT_DETECTOR == DEFAULT_DETECTOR


@pytest.mark.parametrize("name", ["", "scan", "watch", "attack train"])
def test_help_shows_flags_with_no_type(run, name):
    status, output, _ = run(*name.split(), "--help")
    assert status == 0
    assert "--help" in output
    assert "bool" not in output


def test_ray_gives_the_same_lines_and_outlives_a_deadly_file(tiny_folder, tiny_onnx, folder, monkeypatch):
    def load():
        path, names = tiny_folder / "tiny.onnx", drawn_names
        return Guard.load(load_detector(path, names=names, size=256, convention="rgb", device="cpu"), seed=0)

    def load_fragile():
        assert importlib.import_module("ray").get_gpu_ids(), "the worker did not ask for a GPU"
        guard = load()
        check_all = guard.check_all

        def die():
            time.sleep(1)  # Ray sends the earlier lines in the background, and a dead worker's unsent ones are lost.
            os._exit(1)

        guard.check_all = lambda frames, numbers: die() if 4 in numbers else check_all(frames, numbers)
        return guard

    drawn_names = drawn.NAMES
    (folder / "bad.jpg").write_text("not a picture")
    write_video(folder / "a.mp4", [np.zeros((64, 64, 3), np.uint8)] * 6)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')  # Ray counts it, and nothing runs on it.
    there = list(scan_on_ray(load_fragile, find_sources([folder]), device="cuda"))
    here = [verdict.to_dict() for verdict in scan(load(), folder)]
    killer = there.pop(4)
    assert (killer["status"], killer["frame"], Path(killer["source"]).name) == ("unchecked", 4, "a.mp4")
    assert "the worker died" in killer["error"]
    assert [line | {"ms": 0} for line in there] == [line | {"ms": 0} for line in here[:4] + here[6:]]
