"""Each runtime gives PyTorch's answers, on the device that was asked for."""

import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import tiny as drawn
from references import export_tiny

from patchcanary import Guard, PatchcanaryError, load_detector
from patchcanary.detectors import loading, runtimes


@pytest.fixture(scope="module")
def tiny_file(tiny_onnx):
    return lambda **options: load_detector(tiny_onnx[1], names=drawn.NAMES, size=256, convention="rgb", **options)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_runtime_gives_pytorchs_verdicts(tiny, tiny_patch, runtime):
    frames = [drawn.photo(0)[0], *(drawn.wear(*drawn.photo(seed), tiny_patch) for seed in (1, 2))]
    guard = Guard.load(tiny, runtime=runtime, seed=0)
    found, wanted = guard(frames), Guard.load(tiny, seed=0)(frames)
    assert guard.detector.runtime == runtime
    assert [verdict.status for verdict in found] == [verdict.status for verdict in wanted]
    assert [verdict.score for verdict in found] == pytest.approx([verdict.score for verdict in wanted], abs=0.02)


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_windows_of_changing_shapes_get_their_own_answers(tiny, tiny_file, runtime):
    detector, rng = tiny_file(runtime=runtime), np.random.default_rng(0)
    for _ in range(6):
        sides = rng.choice([128, 150, 224], rng.integers(1, 9))
        windows = [drawn.background(rng, (side, side)) for side in sides]
        for found, wanted in zip(detector.on_windows(windows), tiny.on_windows(windows), strict=True):
            np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-3)


def test_windows_share_one_pass_of_a_fixed_input(tiny, tmp_path):
    detector = load_detector(export_tiny(tiny, tmp_path / "a.onnx"), names=drawn.NAMES, convention="rgb")
    run, passes = detector.run, []
    detector.run = lambda images: passes.append(len(images)) or run(images)
    windows = [drawn.photo(seed, (160, 128)) for seed in (0, 1)]
    for found, (_, box) in zip(detector.on_windows([pixels for pixels, _ in windows]), windows, strict=True):
        assert found.boxes[found.scores[:, 0].argmax()] == pytest.approx(box, abs=15)
    assert passes == [1]
    with pytest.raises(PatchcanaryError, match="export it again at 320"):
        load_detector(detector, size=320)


def test_half_precision_is_on_request_and_only_where_it_is_real(tiny, monkeypatch, caplog):
    monkeypatch.setattr(loading, "has_half", lambda *_: False)
    assert not load_detector(tiny, half=True).half
    assert "float32" in caplog.text
    monkeypatch.setattr(loading, "has_half", lambda *_: True)
    half, full = (load_detector(tiny, half=half).detect(drawn.photo(0)[0]).scores[0] for half in (True, False))
    assert 0 < abs(half - full) < 0.05


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_a_gpu_that_is_not_there_is_an_error(tiny_file, runtime):
    with pytest.raises(PatchcanaryError, match="--device cpu"):
        tiny_file(runtime=runtime, device="cuda:99")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_that_onnx_runtime_passes_over_is_an_error(tiny_file, monkeypatch):
    """Its GPU package lists the provider even with no driver, and then runs on the CPU."""
    monkeypatch.setattr("patchcanary.detectors.runtimes._onnxruntime_has_cuda", lambda: True)
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: ["CPUExecutionProvider"])
    with pytest.raises(PatchcanaryError, match="cannot use cuda"):
        tiny_file(device="cuda")


def test_cuda_is_preloaded_searched_briefly_and_never_left_in_silence(monkeypatch, capsys):
    library = Mock()
    library.get_available_providers.return_value = ["CUDAExecutionProvider"]
    library.preload_dlls.side_effect = lambda: print("Failed to load libcudnn")
    library.InferenceSession.return_value.get_providers.return_value = ["CUDAExecutionProvider"]
    library.InferenceSession.return_value.get_inputs.return_value = [Mock()]
    monkeypatch.setattr(runtimes, "_onnxruntime", lambda: library)
    monkeypatch.setattr(runtimes, "_onnxruntime_has_cuda", runtimes._onnxruntime_has_cuda.__wrapped__)
    assert runtimes.pick_device(None, "onnxruntime") == "cuda"
    calls = [name for name, *_ in library.mock_calls]
    assert calls.index("preload_dlls") < calls.index("InferenceSession")
    (_, _, providers), options = library.InferenceSession.call_args
    assert (providers[0][1]["cudnn_conv_algo_search"], options) == ("HEURISTIC", {"enable_fallback": 0})
    assert capsys.readouterr().out == ""


def test_a_loaded_detector_is_not_left_on_another_device_than_was_asked_for(tiny):
    with pytest.raises(PatchcanaryError, match="was loaded on cpu"):
        Guard.load(tiny, device="cuda")


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_runtime_is_started_without_its_telemetry(tiny_onnx, tmp_path, runtime):
    """Each would keep an id for this machine under the home folder."""
    code = (
        "import sys; from patchcanary import Guard, load_detector;"
        "Guard.load(load_detector(sys.argv[1], names='a,b,c', runtime=sys.argv[2]), protect='a');"
        "sys.exit(any(name.startswith('openvino_telemetry') and module for name, module in sys.modules.items()))"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    assert subprocess.run([sys.executable, "-c", code, tiny_onnx[1], runtime], env=environment).returncode == 0
    assert not list(tmp_path.iterdir())
