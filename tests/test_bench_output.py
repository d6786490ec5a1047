"""What `bench` writes for people: tables, figures and the conclusion, from made-up records and stored results."""

import csv
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from patchcanary import PatchcanaryError
from patchcanary.bench.photos import tables as photo_tables
from patchcanary.bench.photos.records import Evasion, Judgement, Record
from patchcanary.bench.report.figures import charts_of
from patchcanary.bench.report.tables import tables_of
from patchcanary.bench.results import (
    TABLES,
    Measurement,
    as_csv,
    conclusion_of,
    latex_text,
    read_results,
    render,
    require_own_folder,
    write_report,
    write_results,
)
from patchcanary.bench.statistics import paired_test, rate_by_photo

STORED = Path(__file__).parent / "stored" / "results-1.json"
ODD = "=_%&#\\input{x}~^$x$|<b>[*--\né Łß Ж人\x07"


def results_with(**tables):
    rows = {name: [{"detector": "yolo"} | row for row in tables.get(name, ())] for name in TABLES}
    return {"settings": {}} | rows


def as_markdown(results):
    return render("bench/report/results.md.jinja", tables=tables_of(results))


def said(alarm, *, has_box=True):
    score, findings = 0.9 * alarm, [(0, 0, 1, 1)] * (alarm and has_box)
    return [Judgement(alarm=alarm, caught=alarm, score=score, image_score=score, findings=findings, ms=20)]


def made_up(first, second, attack):
    """Of 20 photos, the patch works in 16. The first defence catches 12, and the second, with no box, 4 of those."""
    records = []
    for number in range(20):
        where = {"photo": str(number), "rendering": "sharp", "placement": "centred"}
        quiet = {first: said(False), second: said(number == 0, has_box=False)}
        evasion = Evasion(steps=5 * number + 1, hidden=True, draws=10, passed=10, passed_unseen=0)
        records.append(Record(**where, kind="clean", judgements=quiet, evasions={first: [evasion]}))
        judged = {first: said(number < 12), second: said(number < 4, has_box=False)} if number < 16 else {}
        sizes, outcome = {"height": 0.9 if number < 12 else 0.2, "area": 0.03}, "hidden" if judged else "seen"
        records.append(Record(**where, **sizes, kind=attack, outcome=outcome, judgements=judged))
    return photo_tables.tables_of(records, {attack: [attack]}, [first, second], steps=100)


@pytest.fixture(scope="module")
def results():
    return results_with(**made_up("ours", "theirs", "dog"))


@pytest.fixture(scope="module")
def odd_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    measured = Measurement(made_up(f"[{ODD}", f"*{ODD}", f"_{ODD}"))
    write_results(folder, "photos", {}, [({"detector": "yolo"}, measured)])
    return folder


def test_defences_are_set_against_attacks_with_intervals_and_attack_success(results):
    table = next(tables_of(results))
    assert [table.head, *table.body] == [
        ["Defence", "False alarms", "dog"],
        ["Attack success", "", "80.0% (60\u201395)"],
        ["Successful attacks", "", "16 of 20"],
        ["ours", "0.0% (0\u201317)", "75.0% (50\u201394)"],
        ["theirs", "5.0% (0\u201315)", "25.0%† (6\u201344)"],
    ]
    assert "† This defence alarms with no box" in table.caption


def test_the_conclusion_gives_the_counts_and_whether_the_difference_is_chance(results):
    text = " ".join(conclusion_of(results))
    for words in (
        "16 of 20 tries",
        "ours caught 75% of 16",
        "ours is ahead of theirs by 50 points",
        "p = 0.008",
        "as a hint",
    ):
        assert words in text


def test_the_figures_show_the_tables_values(results):
    assert {
        chart.name: [point[1:3] for point in chart.points if point.defence == "ours"] for chart in charts_of(results)
    } == {
        "roc": [(0, 0), (0, 0.75), (1, 1)],
        "person-size": [("18\u201330", 0), ("65\u2013100", 1)],
        "patch-area": [("2\u20134", 0.75)],
        "cost": [(20, 0.75)],
        "bypass": [("10", 0.1), ("25", 0.25), ("50", 0.5), ("100", 1)],
    }


def test_a_stored_roc_has_the_area_of_its_auroc_and_no_threshold_alarms_on_a_score_of_zero(results):
    for row in results["rows"]:
        alarms, recalls = np.transpose(row["roc"])
        assert np.trapezoid(recalls, alarms) == pytest.approx(row["auroc"])
        assert row["best_f1"] == pytest.approx(row["f1"])


def test_the_roc_of_an_earlier_release_stays_a_staircase(results):
    chart = next(charts_of(results_with(rows=[results["rows"][0] | {"roc": [[0, 0.25], [0.5, 0.75]]}])))
    assert chart.y_label == "Recall"
    assert [(point.x, point.y) for point in chart.points] == [(0, 0.25), (0.5, 0.25), (0.5, 0.75), (1, 0.75)]


def test_a_bypass_says_beside_it_when_its_attack_ran_out_of_steps_or_was_another():
    def record(number):
        tried = {"ours": ("own-loss", 10, 0) if number else ("own-loss", 10, 10), "theirs": ("search", 5, 9)}
        evasions = {
            name: [Evasion(attack=attack, steps=steps, hidden=True, draws=10, passed=passed, passed_unseen=0)]
            for name, (attack, steps, passed) in tried.items()
        }
        return Record(photo=str(number), kind="clean", rendering="sharp", placement="centred", evasions=evasions)

    rows = photo_tables.tables_of([*map(record, range(4))], {}, ["ours", "theirs"], steps=10)["aware"]
    results = results_with(aware=rows)
    assert [row["out_of_steps"] for row in rows] == [0.75, 0]
    ours, _, stopped, both = conclusion_of(results)
    assert "past ours in 25.0% of the defence's draws on 4 victims" in ours
    assert "on ours ran out of steps on 3 of 4 victims" in stopped
    assert "different attacks (ours: own-loss; theirs: search)" in both
    for text in (next(tables_of(results)).note, next(charts_of(results)).caption):
        assert "ours ran out of steps on 3 of 4" in text and both in text


def test_the_paired_test_is_mcnemars_for_one_trial_a_photo_and_gains_nothing_from_copies():
    for wins, losses in itertools.product((1, 4, 8), (0, 1, 4)):
        outcomes = [(photo, *pair) for photo, pair in enumerate([(1, 0)] * wins + [(0, 1)] * losses + [(1, 1)] * 9)]
        test, copied = paired_test(outcomes), paired_test(outcomes * 5)
        assert test["p"] == copied["p"] == pytest.approx(binomtest(wins, wins + losses).pvalue)
        assert test["low"] <= test["difference"] == pytest.approx((wins - losses) / len(outcomes))
        assert np.allclose([test["low"], test["high"]], [copied["low"], copied["high"]])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("document", ["report.tex", "paper.tex"])
def test_the_latex_compiles_whatever_the_names_hold(odd_folder, document):
    figures = [rf"\includegraphics{{{file.name}}}" for file in odd_folder.glob("figure-*.pdf")]
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{results}%s\end{document}"
    (odd_folder / "paper.tex").write_text(paper % "".join(figures))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", document]
    done = subprocess.run(command, cwd=odd_folder, capture_output=True, encoding="latin-1", check=False)
    assert (done.returncode, len(figures)) == (0, 5), done.stdout
    assert "Missing character" not in (odd_folder / document).with_suffix(".log").read_text("latin-1")


def test_names_stay_text_in_every_format(odd_folder):
    name = "=1|<b>_\\input{x}&%\n"
    results = results_with(harmless=[{"defence": name, "ms": -1.0}])
    assert list(csv.reader(as_csv(results["harmless"]).splitlines(True)))[1] == ["yolo", f"'{name}", "-1.0"]
    assert r"| =1\|\<b\>\_\\input{x}\&% | -1.000 |" in as_markdown(results)
    assert r"\_\%\&\#\textbackslash{}input\{x\}\textasciitilde{}" in (odd_folder / "results.tex").read_text()
    page = (odd_folder / "report.html").read_text()
    assert ("|&lt;b&gt;[" in page, "|<b>[" in page) == (True, False)


def test_results_of_the_first_release_show_every_value(tmp_path):
    stored, results = json.loads(STORED.read_text()), read_results(STORED)
    write_report(results, tmp_path)
    assert {"figure-roc.pdf", "figure-bypass.pdf", "results-certified.csv"} <= {
        file.name for file in tmp_path.iterdir()
    }
    shown = (tmp_path / "results.md").read_text()
    for table, index in ((name, number) for name in TABLES for number in range(len(stored.get(name, ())))):
        row = results[table][index]
        for key in (key for key, value in stored[table][index].items() if isinstance(value, float)):
            row[key] += 0.5
            assert as_markdown(results) != shown, (table, key)
            row[key] = stored[table][index][key]


@pytest.mark.parametrize(("wins", "photos"), [(1, 2), (2, 3), (8, 9)])
def test_the_interval_on_a_few_photos_is_the_exact_one(wins, photos):
    rate = rate_by_photo((photo, photo < wins) for photo in range(photos) for _ in range(2))
    assert (rate.low, rate.high) == pytest.approx(tuple(binomtest(wins, photos).proportion_ci()))


def test_hyphens_do_not_become_a_dash():
    assert latex_text("a-b---c") == "a-b-{}-{}-c"


@pytest.mark.parametrize("name", ["report.tex", "report.html", "results.csv", "figure-roc.pdf"])
def test_a_users_own_file_in_the_output_folder_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(PatchcanaryError, match=f"holds {name}"):
        require_own_folder(tmp_path, "photos")


def test_a_users_paper_beside_earlier_results_is_refused_and_our_own_is_not(tmp_path, odd_folder):
    require_own_folder(odd_folder, "photos")
    shutil.copy(STORED, tmp_path / "results.json")
    (tmp_path / "report.tex").write_text("\\documentclass{article}\n")
    with pytest.raises(PatchcanaryError, match=r"holds report\.tex"):
        require_own_folder(tmp_path, "photos")


def test_only_a_new_run_removes_a_figure_that_it_does_not_draw(tmp_path):
    (figure := tmp_path / "figure-roc.pdf").write_text("mine")
    write_report(results_with(), tmp_path)
    assert figure.read_text() == "mine"
    write_results(tmp_path, "photos", {}, [])
    assert not figure.exists()
