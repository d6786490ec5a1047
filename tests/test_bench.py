import csv
import json

import pytest
from PIL import Image

from patchcanary import Guard, PatchcanaryError
from patchcanary.bench import lab
from patchcanary.bench.contenders import contender
from patchcanary.bench.exports import as_csv, as_latex, as_markdown
from patchcanary.bench.plan import BenchPlan, preset_names, read_plan
from patchcanary.bench.preparing import Preparation
from patchcanary.core.files import ASSETS
from patchcanary.core.progress import no_progress
from patchcanary.guard.matching import STARTERS

PATCH = ASSETS / "patches" / "yolov8n-plain.png"
OWN_DEFENCE = """
from patchcanary import Finding, Verdict

class Nervous:
    def __init__(self, detector, protected):
        pass

    def judge(self, scene, rng):
        return Verdict("attacked", 0.9, detections=scene.detections, findings=(Finding("nerves", 0.9, (0, 0, 1, 1)),))
"""


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_config_runs_the_protocol_and_a_second_run_adds_only_what_is_new(
    run, yolo_path, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=<b>x.png").write_bytes(PATCH.read_bytes())
    (tmp_path / "mine.py").write_text(OWN_DEFENCE)
    config = f'detectors = ["{yolo_path}"]\ntest = "photos"\npatches = ["=<b>x.png"]\nrenderings = ["sharp"]\n'
    (tmp_path / "b.toml").write_text(
        config + 'defences = ["guard", "none"]\nconfidence_every = 1\nmax_photos = 3\ndraws = 1'
    )
    status, output, _ = run("bench", "b.toml", "--out", "out")
    results = results_in(tmp_path / "out")
    guard, bare = (it for it in results["rows"] if it["placement"] == "centred")
    assert (status, guard["attack_success"], guard["counts"]["recall"]["total"]) == (0, 1, 3)
    assert (guard["recall"], guard["false_alarms"], guard["f1"], bare["recall"], bare["passes"]) == (1, 0, 1, 0, 0)
    assert guard["ap50"] > bare["ap50"]
    assert guard["mask_iou"] > 0.5
    [confidence] = (row["mean_confidence"] for row in results["confidence"])
    assert confidence["attacked"] < confidence["inpaint, true mask"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert "=<b>x" in output

    judged, judge = [], lab.judge
    monkeypatch.setattr(
        lab, "judge", lambda defence, *rest: judged.append(type(defence).__name__) or judge(defence, *rest)
    )
    run("bench", "b.toml", "--defence", "mine:Nervous", "--defence", "guard", "--out", "out")
    nervous, again = (it for it in results_in(tmp_path / "out")["rows"] if it["placement"] == "centred")
    assert (set(judged), again, nervous["false_alarms"], nervous["recall"]) == ({"Nervous"}, guard, 1, 0)
    assert "data:image/jpeg" in (tmp_path / "out" / "report.html").read_text()


def test_a_mistake_in_a_users_defence_is_told_with_its_line(run, yolo_path, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text(OWN_DEFENCE.replace('"attacked", 0.9, ', ""))
    options = "--detector", yolo_path, "--patch", PATCH, "--defence", "broken:Nervous", "--quick", "--out", "out"
    status, _, errors = run("bench", "--test", photos, *options)
    assert (status, "broken.py, line 9" in errors, "internal" in errors) == (2, True, False)


def test_paired_folders_and_yolo_labels(run, yolo_path, hidden, tmp_path):
    for folder, scene in (("images", hidden[0].victim.scene), ("attacked", hidden[0].scene)):
        (tmp_path / folder).mkdir()
        Image.fromarray(scene.pixels).save(tmp_path / folder / "a.png")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text("0 0.01 0.01 0.01 0.01\n")
    data = "--test", tmp_path / "images", "--paired", tmp_path / "attacked", "--no-side-tables"
    assert run("bench", *data, "--detector", yolo_path, "--defence", "guard", "--quick", "--out", tmp_path)[0] == 0
    row = results_in(tmp_path)["rows"][0]
    assert (row["attack"], row["recall"], row["ap50"]) == ("attacked (paired)", 1, 0)


@pytest.mark.parametrize("spread", [(), ("--ray", "local")])
def test_workers_fill_the_cache_that_one_process_reads(run, yolo_path, photos, tmp_path, monkeypatch, spread):
    call = "bench", "--test", photos, "--max-photos", 2, "--detector", yolo_path, "--patch", PATCH, "--out", tmp_path
    call += "--defence", "repair", "--no-side-tables", "--draws", 1
    assert run(*call, "--workers", 1 if spread else 2, *spread)[0] == 0
    rows = results_in(tmp_path)["rows"]
    monkeypatch.delattr(lab, "judge")
    assert (run(*call)[0], results_in(tmp_path)["rows"], rows[0]["recall"] > 0.5) == (0, rows, True)


def test_speed_mode_accounts_for_the_guarded_time(run, yolo_path, photos, tmp_path):
    assert (
        run("bench", "--speed", "--test", photos, "--max-photos", 1, "--detector", yolo_path, "--out", tmp_path)[0] == 0
    )
    batched, single = results_in(tmp_path)["speed"]
    assert {"detector", "segmenter", "experiments"} <= batched["stages"].keys()
    assert 0 < sum(single["stages"].values()) <= single["guarded_ms"]
    assert "ultralytics_ms" in single


def test_every_preset_names_defences_that_exist(yolo, tmp_path, monkeypatch):
    guard = Guard.load(yolo)
    monkeypatch.setattr(Preparation, "guard", lambda *_, **__: STARTERS / "yolov8n.guard")
    monkeypatch.setattr(Guard, "load", lambda *_, **__: guard)
    prepare = Preparation.of(BenchPlan(), yolo, tmp_path, no_progress)
    names = {name for preset in preset_names() for name in read_plan(None, {"preset": preset}).defences}
    keys = {name: contender(name, guard, prepare).key for name in names - {"udf", "detectorguard"}}
    assert len(set(keys.values())) == len(keys) > 40
    for name, advice in (
        ("guard;colour=red", "no setting 'colour'"),
        ("udf", "--train"),
        ("no.such:thing", "No module"),
    ):
        with pytest.raises(PatchcanaryError, match=advice):
            contender(name, guard, prepare)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('defenses = ["guard"]', "key 'defenses' is unknown"),
        ("draws = 0", "key 'draws'"),
        ('preset = "x"', "no preset"),
    ],
)
def test_a_mistake_in_a_config_names_its_key(tmp_path, text, message):
    (tmp_path / "b.toml").write_text(text)
    with pytest.raises(PatchcanaryError, match=message):
        read_plan(tmp_path / "b.toml", {})


def test_names_stay_text_in_every_format():
    name = "=1|<b>_\\input{x}&%\n"
    results = {"harmless": [{"defence": name, "ms": -1.0}]}
    assert list(csv.reader(as_csv(results["harmless"]).splitlines(True)))[1] == [f"'{name}", "-1.0"]
    assert r"| =1\|\<b\>\_\\input{x}\&% | -1.000 |" in as_markdown(results)
    assert r"=1\textbar{}\textless{}b\textgreater{}\_\textbackslash{}input\{x\}\&\% & " in as_latex(results)
