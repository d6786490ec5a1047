"""The slim package's size, and its memory and time to the first verdict beside a bare ONNX Runtime script.

    python scripts/measure_slim.py MODEL.onnx PHOTO [--environment DIR] [--runs N]

It installs ./slim into a new environment, unless one is given. It runs on Linux and macOS.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE = """
import sys, cv2, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
entry = session.get_inputs()[0]
sides = [side if isinstance(side, int) else 640 for side in entry.shape[:1:-1]]
blob = cv2.dnn.blobFromImage(cv2.imread(sys.argv[2]), 1 / 255, sides, swapRB=True)
print(session.run(None, {entry.name: blob})[0].shape, flush=True)
"""
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
ENVIRONMENT["ORT_DISABLE_TELEMETRY"] = "1"


def megabytes_in(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir()) / 1e6


def run_once(command: list[str | Path]) -> tuple[float, float]:
    """The seconds to its first line, and its peak resident megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=ENVIRONMENT)
    line = process.stdout.readline()
    seconds = time.perf_counter() - started
    _, status, usage = os.wait4(process.pid, 0)
    if not line or os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"this failed: {command}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(environment: Path, model: str, photo: str, runs: int) -> None:
    programs = environment / "bin"
    if not programs.is_dir():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        slim = Path(__file__).parents[1] / "slim"
        subprocess.run([programs / "pip", "install", "--quiet", slim.absolute()], check=True, env=ENVIRONMENT)
    print(f"installed, with pip: {megabytes_in(environment / 'lib'):.0f} MB")
    commands = {
        "bare script": [programs / "python", "-c", BARE, model, photo],
        "patchcanary": [programs / "patchcanary", "scan", photo, "--detector", model, "--json"],
    }
    # The first round fills the disk cache, and is left out.
    rounds = [{name: run_once(command) for name, command in commands.items()} for _ in range(runs + 1)][1:]
    seconds = {name: statistics.median(timings[name][0] for timings in rounds) for name in commands}
    for name in commands:
        megabytes = max(timings[name][1] for timings in rounds)
        print(f"{name}: first line after {seconds[name]:.2f} s, {megabytes:.0f} MB resident")
    print(f"{seconds['patchcanary'] / seconds['bare script']:.1f} times as long (medians of {runs} runs)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("--environment", type=Path)
    parser.add_argument("--runs", type=int, default=9)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(given.environment or Path(scratch), given.model, given.photo, given.runs)
