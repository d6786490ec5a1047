"""`bench` on photos, with the tiny detector."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny as drawn
from PIL import Image

import patchcanary
from patchcanary import Guard, PatchcanaryError
from patchcanary.attacks.applier import trials
from patchcanary.attacks.patch_files import shipped_patches
from patchcanary.attacks.wearing import Places
from patchcanary.baselines.nutnet import SHIPPED_NUTNET
from patchcanary.bench.defences.factories import settings_for
from patchcanary.bench.defences.registry import load_defence, named_defence
from patchcanary.bench.photos.experiment import pair_up, place_in
from patchcanary.bench.plan import BenchPlan, preset_names, read_patches, read_plan
from patchcanary.bench.preparing import Preparation
from patchcanary.bench.report.figures import charts_of
from patchcanary.bench.report.tables import LAYOUT
from patchcanary.bench.results import read_results
from patchcanary.bench.run import run_bench
from patchcanary.core.progress import no_progress
from patchcanary.media.images import read_image
from patchcanary.ops.pixels import pad, resize
from patchcanary.probes import Bank, Canary, canary_framing, woodpecker_framing
from patchcanary.protocol.trials import victims_in

STORED = Path(__file__).parent / "stored" / "results-1.json"
OWN_DEFENCES = """
from pathlib import Path

from patchcanary import Detections, Finding, Verdict


class Nervous:
    def __init__(self, detector, protected):
        self.alarms = not Path("calm").exists()

    def judge(self, scene, rng):
        if not self.alarms:
            return Verdict("clean", 0.1)
        corner = Detections.of([[0, 0, 4, 4]], [0.9], [0], ["person"])
        restored = Detections.of([[0, 0, 4, 4]], [0.9], [0], ["person"], restored=True)
        findings = (Finding("nerves", 0.9, (0, 0, 1, 1)),)
        return Verdict("attacked", 0.9, detections=restored, missed=corner, findings=findings)


class Broken(Nervous):
    def judge(self, scene, rng):
        return 1 / 0


class Boxless:
    def __init__(self, detector, protected, sure: float = 0.9, note="x", label: str = ""):
        self.protected, self.sure = protected, sure
        assert (note, label) in (("x", ""), ("5", "007"))

    def judge(self, scene, rng):
        is_empty = len(scene.detections.only(self.protected)) == 0
        return Verdict("attacked", self.sure) if is_empty else Verdict("clean", 0.1)


class Learner:
    def __init__(self, detector, protected):
        self.photos = 0

    def train_weights(self, training):
        with open("trainings", "a") as log:
            log.write(f"{len(training.victims)} {training.run.budget.seconds:g};")
        return {"photos": [len(training.scenes)]}

    def load_weights(self, weights):
        self.photos = int(weights["photos"])

    def judge(self, scene, rng):
        return Verdict("clean", self.photos / 10)
"""


def hides_all(detector, patch, pixels):
    victims = victims_in(detector.look(pixels), [0])
    return victims and all(trials(detector, victims).of(patch).outcome(victim) == "hidden" for victim in victims)


@pytest.fixture(scope="module")
def people(tiny, tiny_patch):
    """Three photos in which the patch works, each with its person's box."""
    photos = (photo for photo in map(drawn.photo, range(100)) if hides_all(tiny, tiny_patch, photo[0]))
    return list(itertools.islice(photos, 3))


@pytest.fixture
def folder(tmp_path, monkeypatch, people, tiny_patch):
    """The current folder, with three labelled photos in `images`, a `patch.png` and the module `mine`."""
    monkeypatch.chdir(tmp_path)
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    for number, (pixels, box) in enumerate(people):
        Image.fromarray(pixels).save(f"images/{number}.png")
        centre, size = (box[:2] + box[2:]) / 2 / drawn.SHAPE[::-1], (box[2:] - box[:2]) / drawn.SHAPE[::-1]
        Path(f"labels/{number}.txt").write_text(" ".join(map(str, [0, *centre, *size])))
    Image.fromarray(tiny_patch).save("patch.png")
    Path("mine.py").write_text(OWN_DEFENCES)
    return tmp_path


@pytest.fixture
def options(tiny_onnx):
    return *tiny_onnx, "--test", "images", "--patch", "patch.png", "--no-side-tables", "--draws", 1, "--out", "out"


@pytest.fixture
def bench(run, folder, options):
    """Runs `bench` with more options, and gives its results and its standard error."""

    def call(*more):
        status, _, errors = run("bench", *options, *more)
        assert status == 0, errors
        return read_results(folder / "out" / "results.json"), errors

    return call


def row(results, table="rows", **wanted):
    return next(line for line in results[table] if wanted.items() <= line.items())


def test_a_config_runs_the_whole_protocol(run, folder, tiny_onnx):
    Path("patch.png").rename("=<b>x.png")
    Path("b.toml").write_text(
        'test = "images"\npatches = ["=<b>x.png"]\ndefences = ["guard", "none", "true-mask"]\n'
        'confidence_every = 1\ndraws = 2\nareas = [0.02]\npieces = [2]\nshapes = ["round", "tall"]'
    )
    status, output, errors = run("bench", "b.toml", *tiny_onnx, "--out", "out")
    assert status == 0, errors
    results = read_results(folder / "out" / "results.json")
    guard, bare, told = (row(results, defence=name, rendering="both") for name in ("guard", "none", "true-mask"))
    assert guard["counts"]["attack_success"]["total"] == 6
    assert row(results, rendering="sharp", placement="centred")["attack_success"] == 1
    assert row(results, placement="area 0.02")["attack_success"] == 0
    assert (bare["recall"], bare["passes"], told["passes"], told["false_alarms"]) == (0, 0, 1, 0)
    assert min(told["recall"], guard["given_back"]) > 0.5
    assert (told["ap50"] > bare["ap50"], told["restored_nobody"], guard["passes"] > 0) == (True, 0, True)
    assert {line["placement"] for line in results["rows"]} >= {"off-centre", "2 pieces", "round", "tall"}
    assert {line["images"] for line in results["harmless"]} >= {"clean", "grey card"}
    confidence = row(results, "confidence", placement="centred")["mean_confidence"]
    assert confidence["attacked"] + 0.2 < confidence["inpaint, true mask"]
    page = Path("out/report.html").read_text()
    assert ("&lt;b&gt;x" in page, "<b>x" in page, "=<b>x" in output) == (True, False, True)
    assert page.index("hid its wearer") < page.index("data:image/jpeg") < page.index("<table")
    assert {file.stem for file in Path("out").glob("*.pdf")} == {
        f"figure-{name}" for name in ("roc", "person-size", "patch-area", "cost")
    }
    keys = {key for table in ("rows", "comparisons", "sizes", "harmless") for line in results[table] for key in line}
    assert keys - LAYOUT["columns"].keys() <= set(LAYOUT["hidden"])


def test_a_single_rendering_is_labelled_as_itself(bench):
    Path("b.toml").write_text('renderings = ["sharp"]')
    results, _ = bench("b.toml", "--defence", "none")
    assert [line["rendering"] for line in results["rows"]] == ["sharp"]


def test_a_second_run_reuses_the_same_results_and_says_so(bench):
    Path("b.toml").write_text("confidence_every = 1")  # These are kept too, and are no judgements.
    first, errors = bench("b.toml", "--defence", "jpeg")
    assert "Reused" not in errors
    second, errors = bench("b.toml", "--defence", "jpeg", "--defence", "jpeg;quality=5")
    counts = first["rows"][0]["counts"]
    assert f"12 attacked images, {counts['recall']['total'] + counts['false_alarms']['total']} judgements" in errors
    assert row(second, defence="jpeg") == row(first, defence="jpeg")
    assert bench("--defence", "jpeg", "--confidence", 0.3)[0]["settings"]["detectors"][0]["reused"]["cases"] == 0


def test_a_changed_guard_is_measured_anew_on_the_same_attacked_images(bench, folder, options):
    bench()
    package = shutil.copytree(Path(patchcanary.__file__).parent, folder / "copy" / "patchcanary")
    with (package / "guard" / "decision.py").open("a") as source:
        source.write("# Another release.\n")
    command = [sys.executable, "-m", "patchcanary", "bench", *map(str, options)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(package.parent)}, check=True)
    [provenance] = read_results(folder / "out" / "results.json")["settings"]["detectors"]
    assert provenance["reused"] == {"cases": 12, "judgements": 0}


def test_a_users_defence_is_never_reused_since_what_it_loads_may_have_changed(bench):
    results, _ = bench("--defence", "mine:Nervous")
    nervous = results["rows"][0]
    assert [nervous[key] for key in ("false_alarms", "recall", "restored_nobody", "missed_nobody")] == [1, 0, 1, 1]
    assert "data:image/jpeg" in Path("out/report.html").read_text()
    Path("calm").touch()
    results, errors = bench("--defence", "mine:Nervous")
    assert (results["rows"][0]["false_alarms"], "Ran afresh" in errors) == (0, True)


def test_an_alarm_with_no_box_counts_for_its_image_and_is_compared_as_such(bench):
    results, _ = bench("--defence", "mine:Nervous", "--defence", "mine:Boxless;sure=0.7;note=5;label=007")
    boxed, boxless = results["rows"][:2]
    assert [boxed[key] for key in ("recall_by", "recall", "image_recall", "auroc")] == ["box", 0, 1, 0.5]
    assert [boxless[key] for key in ("recall_by", "recall", "image_recall", "auroc")] == ["image", 1, 1, 1]
    assert row(results, "harmless", defence=boxless["defence"])["ap50"] > 0.5
    differences = {line["measure"]: (line["difference"], line["p"]) for line in results["comparisons"]}
    assert differences == {"image_recall": (0, 1), "restored": (0, 1), "false_alarms": (1, 0.25)}
    for by in ("height", "area"):
        sizes = [size for size in results["sizes"] if (size["by"], size["defence"]) == (by, boxless["defence"])]
        assert sum(size["counts"]["recall"]["count"] for size in sizes) == boxless["counts"]["recall"]["total"]


def test_a_users_defence_is_trained_once_in_each_run_unless_it_is_given_weights(bench):
    def scores(name):
        bench(
            "--defence", name, "--train", "train", "--guard", "starter", "--minutes", 2, "--condition", "confidence-0.3"
        )
        lines = map(json.loads, Path("out/records.jsonl").read_text().splitlines())
        return {draw["image_score"] for line in lines for draw in line["judgements"].get(name, ())}

    Path("train").mkdir()
    shutil.copy("images/0.png", "train")
    assert scores("mine:Learner") == {0.1}
    [weights] = Path("out").glob("mine-Learner-*.safetensors")
    shutil.copy("images/1.png", "train")
    assert (scores("mine:Learner"), scores(f"mine:Learner;weights={weights}")) == ({0.2}, {0.1})
    assert Path("trainings").read_text() == "1 120;2 120;"


def test_a_rival_is_trained_by_the_same_hook_and_kept(folder, tiny):
    frames = [load_defence("udf", Guard.load(tiny), train=["images"], minutes=0.005).defence.frame for _ in range(2)]
    assert (bool(frames[0].std() > 0), frames[0].equal(frames[1])) == (True, True)


def test_with_no_attack_every_photo_counts_for_false_alarms(run, folder, tiny_onnx):
    Image.new("RGB", (256, 192), "grey").save("images/empty.png")
    options = "--test", "images", "--no-side-tables", "--defence", "mine:Boxless", "--out", "out"
    status, _, errors = run("bench", *tiny_onnx, *options)
    assert status == 0, errors
    results = read_results(folder / "out" / "results.json")
    assert (results["rows"], [line["false_alarms"] for line in results["harmless"]]) == ([], [0.25])


def test_shipped_names_our_patches_unless_a_file_has_that_name(folder):
    Path("b.toml").write_text('patches = "shipped"')
    assert read_patches(read_plan(folder / "b.toml", {}).patches)[1]["shipped/"] == list(shipped_patches())
    Path("shipped").mkdir()
    shutil.copy("patch.png", "shipped")
    assert list(read_patches(["shipped"])[0]) == ["patch"]


def test_a_box_in_a_crowd_is_neither_right_nor_wrong(bench):
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(3)]
    crowd = {"image_id": 0, "category_id": 1, "bbox": [0, 0, 50, 50], "iscrowd": 1}
    labels = {"images": images, "categories": [{"id": 1, "name": "person"}], "annotations": [crowd]}
    Path("instances_images.json").write_text(json.dumps(labels))
    results, _ = bench("--defence", "mine:Nervous")
    missed, restored = (
        results["harmless"][0]["counts"]["missed_nobody"],
        results["rows"][0]["counts"]["restored_nobody"],
    )
    assert (missed["count"], missed["total"]) == (4, 4)
    assert restored["count"] == restored["total"] < results["rows"][0]["counts"]["recall"]["total"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--defence", "mine:Broken"), "mine.py, line 22"),
        (("--defence", "lgs", "--attack", "aware", "--adaptive", "guess"), "'own-loss', 'bpda' or 'search'"),
        (("--defence", "guard;colour=red"), "no setting 'colour'"),
        (("--defence", "guard;block=red"), "block must be one of grey, noise, black, white, not 'red'"),
        (("--defence", "guard;position=top"), "position must be one of centre, "),
        (("--defence", "mine:Boxless;sure=very"), "sure must be float, not 'very'"),
        (("--defence", "mine:Boxless;note=y"), "mine.py, line 28"),
        (("--defence", "mine:Learner;colour=red"), "no setting 'colour'"),
        (("--defence", "mine:Learner;weights=patch.png"), "not a safetensors file"),
        (("--paired", "images"), "keep the attacked photos apart"),
        (("--defence", "udf"), "--train"),
        (("--defence", "no.such:thing"), "No module"),
        (("--condition", "fog"), "no condition 'fog'"),
        (("--cutouts", "images"), "without --camera"),
        (("--train", "images"), "keep them apart"),
    ],
)
def test_what_cannot_be_measured_is_an_error(run, folder, options, more, message):
    status, _, errors = run("bench", *options, *more)
    assert (status, message in errors, "internal" in errors) == (2, True, False), errors


def test_paired_photos_are_all_accounted_for(run, bench, options, people):
    Path("attacked").mkdir()
    Image.fromarray(np.zeros_like(people[0][0])).save("attacked/0.png")
    results, errors = bench("--paired", "attacked", "--defence", "none")
    paired = row(results, attack="attacked (paired)")
    assert (paired["attack_success"], paired["rendering"]) == (1, "as given")
    assert "no attacked copy of 2 of the test photos" in errors
    Image.fromarray(people[1][0]).save("attacked/one.png")
    status, _, errors = run("bench", *options, "--paired", "attacked")
    assert (status, "one.png has no partner" in errors) == (2, True)


def test_letterboxed_copies_with_a_suffix_are_judged_where_their_victim_is(bench, people, tiny, tiny_patch):
    for name in ("attacked", "harmless"):
        Path(name).mkdir()
    for number, (pixels, _) in enumerate(people):
        worn = trials(tiny, victims_in(tiny.look(pixels), [0])).of(tiny_patch).pixels
        side = max(drawn.SHAPE)
        for name, picture in {"attacked": worn, "harmless": pixels}.items():
            top = (side - len(picture)) // 2 * (number > 0)
            Image.fromarray(pad(picture, (side, side), top=top)).save(f"{name}/{number}_adv.png")
    results, _ = bench("--paired", "attacked", "--paired", "harmless", "--defence", "none")
    attacked, harmless = (row(results, attack=f"{name} (paired)") for name in ("attacked", "harmless"))
    assert (attacked["attack_success"], harmless["attack_success"], harmless["occluded"]) == (1, 0, 0)


def test_a_copy_with_bars_on_all_sides_is_judged_where_its_victim_is(bench, people):
    Path("harmless").mkdir()
    height, width = drawn.SHAPE
    for number, (pixels, _) in enumerate(people):
        Image.fromarray(pad(pixels, (3 * height // 2, 3 * width // 2))).save(f"harmless/{number}.png")
    results, _ = bench("--paired", "harmless", "--defence", "none")
    assert row(results, attack="harmless (paired)")["attack_success"] == 0
    clean = people[0][0]
    copy = resize(pad(clean, (2 * height, 2 * width), width // 2, height // 2), height, width)
    assert place_in(copy, clean, (height // 2, width // 2)) * 4 == pytest.approx([width, height, 3 * width, 3 * height])
    assert place_in(clean, clean, (height // 2, width // 2)).tolist() == [0, 0, width, height]


def test_settings_are_read_when_a_type_is_imported_only_for_the_type_checker():
    def factory(detector: "Detector", protected, size: "int" = 5, name: "str" = ""): ...  # noqa: F821

    assert settings_for(factory, {"size": "7", "name": "8"}) == {"size": 7, "name": "8"}


def test_another_defences_weights_are_refused(tiny):
    with pytest.raises(PatchcanaryError, match="does not hold this defence's weights"):
        load_defence(f"udf;weights={SHIPPED_NUTNET}", Guard.load(tiny, None))


def test_the_photo_is_found_between_any_bars_and_not_in_a_stretched_copy():
    rng = np.random.default_rng(0)
    for _ in range(20):
        height, width = rng.permutation([128, rng.integers(50, 110)]).tolist()
        clean = resize(rng.integers(256, size=(12, 12, 3), dtype=np.uint8), height, width)
        left, top = rng.integers(2) * ((128 - np.array([width, height])) // 2)
        copy = pad(clean, (128, 128), left, top, int(rng.integers(256)))
        copy[40:60, 40:60] = 0
        assert place_in(copy, clean, (500, 500)).tolist() == [left, top, left + width, top + height]
        assert place_in(resize(clean, 128, 128), clean, (500, 500)) is None


@pytest.mark.parametrize(
    ("attacked", "test", "expected"),
    [
        ("a_1_adv a_adv", "a a_1", ["a_1", "a"]),
        ("a_1 a", "a a_1", ["a_1", "a"]),
        ("1.jpg 2-step30 10adv", "1 2 10", ["1", "2", "10"]),
        ("a_1_adv", "a a_1", "could be the copy of a.jpg or of a_1.jpg"),
        ("a_adv", "x/a y/a", "could be the copy of x/a.jpg or of y/a.jpg"),
        ("a_adv a_mask", "a", "are both copies of a.jpg"),
        ("10", "1", "has no partner"),
    ],
)
def test_copies_are_paired_by_name_or_the_cause_is_told(attacked, test, expected):
    files = [Path(f"{stem}.png") for stem in attacked.split()], [Path(f"{stem}.jpg") for stem in test.split()]
    if isinstance(expected, str):
        with pytest.raises(PatchcanaryError, match=expected):
            pair_up(*files)
    else:
        assert [file.stem for file in pair_up(*files)] == expected


def test_each_condition_is_a_row_with_its_own_control(bench, tiny, tiny_patch):
    def pair(seed):
        pixels = drawn.background(np.random.default_rng(0))
        for left in (30, 158):
            drawn.draw_person(pixels, left, 30, 125, np.random.default_rng(seed))
        return pixels

    both_hidden = next(pixels for pixels in map(pair, range(50)) if hides_all(tiny, tiny_patch, pixels))
    Image.fromarray(both_hidden).save("images/3.png")
    Path("b.toml").write_text('renderings = ["sharp"]')
    Path("labels/3.txt").write_text("0 0.5 0.5 0.1 0.1\n" * 10)
    names = "garment", "monochrome", "far", "crowd", "two-wearers", "decoy", "off-centre", "confidence-0.7"
    conditions = [part for name in names for part in ("--condition", name)]
    results, _ = bench("b.toml", *conditions, "--defence", "true-mask", "--no-centred", "--clean", "images/0.png")
    tried = {line["placement"]: line["counts"]["attack_success"]["total"] for line in results["rows"]}
    assert 0 < tried.pop("confidence-0.7") <= 4
    assert tried == {"garment": 4, "monochrome": 4, "far": 4, "decoy": 4, "off-centre": 4, "crowd": 2, "two-wearers": 1}
    # The tiny detector seldom sees anyone as small as a far person, and sees nobody inside the patch.
    assert row(results, placement="far")["occluded"] > 0.5
    assert row(results, placement="decoy")["attack_success"] == 0
    assert row(results, placement="confidence-0.7")["attack_success"] > 0
    assert row(results, placement="two-wearers")["restored"] == 1
    harmless = {(line["images"], line["placement"]) for line in results["harmless"]}
    assert harmless >= {("clean", "monochrome"), ("clean", "far"), ("images/0.png (clean set)", "confidence-0.7")}


def test_attacks_are_made_for_each_photo(folder, tiny):
    plan = BenchPlan(
        test=["images/0.png"],
        attacks=["per-image", "aware"],
        defences=["grey-frame"],
        steps=50,
        starts=1,
        adaptive=["own-loss"],
    )
    results = run_bench(plan.model_copy(update={"confidence_of": "all", "confidence_every": 1}), lambda _: tiny, folder)
    made = row(results, attack="per-image")
    confidence = row(results, "confidence")["mean_confidence"]
    assert (confidence["attacked"] < confidence["clean"] - 0.1, made["rendering"]) == (True, "sharp")
    aware = results["aware"][-1]
    assert (aware["defence"], aware["steps"], aware["no_box"]) == ("grey-frame", 50, aware["bypass"])
    [evasion] = json.loads(Path("records.jsonl").read_text().splitlines()[0])["evasions"]["grey-frame"]
    [victim] = victims_in(tiny.look(read_image(Path("images/0.png"))), [0])
    worn = trials(tiny, [victim], placement=Places([np.float32(evasion["place"])])).of(
        read_image(Path(evasion["patch"]))
    )
    assert (worn.hides(victim), evasion["hidden"]) == (True, True)


def test_a_second_guard_file_is_compared_on_the_same_detector(yolo_guard, tmp_path):
    name = f"guard;file={STORED.with_name('guard-2.guard')}"
    other = load_defence(name, yolo_guard.at_size(320), out=tmp_path).defence
    assert (other.examiner.copy, bool(yolo_guard.examiner.copy), other.detector.size) == (None, True, 320)


def test_a_defence_is_reported_under_its_label_and_judged_once_for_both(run, bench, options):
    bench("--defence", "jpeg")
    results, errors = bench("--defence", "jpeg;as=JPEG (q=30)", "--defence", "mine:Nervous;as=Ours")
    assert [line["defence"] for line in results["rows"][:2]] == ["JPEG (q=30)", "Ours"]
    assert (" 0 judgements" in errors, "Reused" in errors) == (False, True)
    assert {point.defence for chart in charts_of(results) for point in chart.points} == {"JPEG (q=30)", "Ours"}
    status, _, errors = run("bench", *options, "--defence", "jpeg;as=lgs", "--defence", "lgs")
    assert (status, "the same label" in errors) == (2, True)


@pytest.mark.parametrize("spread", [("--workers", 2), ("--ray", "local", "--workers", 1)])
def test_workers_fill_the_cache_that_one_process_reads(bench, spread):
    first, _ = bench("--defence", "jpeg", *spread)
    second, errors = bench("--defence", "jpeg")
    assert (second["rows"], "Reused" in errors) == (first["rows"], True)


def test_speed_mode_accounts_for_the_guarded_time_and_keeps_to_its_own_folder(run, bench, options):
    results, _ = bench("--speed", "--max-photos", 2)
    assert [line["frames"] for line in results["speed"]] == ["clean photos"] * 2 + ["attacked photos"] * 2
    single = results["speed"][-1]
    assert {"detector", "segmenter", "experiments"} <= single["stages"].keys()
    assert 0 < sum(single["stages"].values()) <= single["guarded_ms"]
    status, _, errors = run("bench", *options)
    assert (status, "holds timings" in errors) == (2, True)


def test_the_quick_preset_brings_its_own_patches(run, folder, tiny_onnx):
    status, _, errors = run("bench", "--preset", "quick", *tiny_onnx, "--test", "images/0.png", "--out", "out")
    assert status == 0, errors
    pooled = row(read_results(folder / "out" / "results.json"), attack="patches/", defence="guard")
    assert pooled["counts"]["attack_success"]["total"] >= 24
    assert all(Path(name).is_file() for name in read_plan(None, {"preset": "quick"}).test)


def test_every_preset_names_defences_that_exist(tiny, tmp_path, monkeypatch):
    plain, picture = Guard.load(tiny), np.zeros((8, 8, 4), np.uint8)
    canaries = [Canary(label, picture) for label in ("zebra", "giraffe", "elephant")]
    bank = Bank(canaries, [picture], canary_framing(), woodpecker_framing())
    guard = Guard(replace(plain.examiner, bank=bank), plain.calibration)
    monkeypatch.setattr(Preparation, "fitted_guard", lambda *_, **__: None)
    monkeypatch.setattr(Guard, "load", lambda *_, **__: guard)
    prepare = Preparation.of(BenchPlan(), tiny, None, tmp_path, no_progress)
    names = {name for preset in preset_names() for name in read_plan(None, {"preset": preset}).defences}
    names |= {"fixed", "grey-square", "guard;without=glance+boxes", "guard;without=masks"}
    keys = {name: named_defence(name, guard, prepare).key for name in names - {"udf", "detectorguard"}}
    assert len(set(keys.values())) == len(keys) > 40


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


def test_results_of_the_first_release_open_and_keep_their_keys(bench):
    stored, results = json.loads(STORED.read_text()), read_results(STORED)
    assert {key: results[key] for key in stored} == stored
    assert BenchPlan.model_validate(stored["settings"]["plan"]).attacks == ["aware"]
    today, _ = bench("--defence", "none")
    assert all(stored[table][0].keys() <= today[table][0].keys() for table in ("rows", "harmless"))
