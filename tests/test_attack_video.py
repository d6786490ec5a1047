"""`attack apply` on videos."""

import json
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import tiny as drawn
from clips import write_video
from PIL import Image

from patchcanary import Detections
from patchcanary.attacks.footage.following import follow
from patchcanary.media.sources import Source, read_frames
from patchcanary.media.video import h264_writer

HEIGHT, STEP = 120, 4
BLANK = np.zeros((360, 640, 3), np.uint8)


def walking(count, lost=(), shape=drawn.SHAPE):
    """Someone walks to the right. In the `lost` frames they cannot be seen."""
    frames = [np.full((*shape, 3), 150, np.uint8) for _ in range(count)]
    for number in set(range(count)) - set(lost):
        drawn.draw_person(frames[number], 30 + STEP * number, 40, HEIGHT, np.random.default_rng(1))
    return frames


def magenta(pixels):
    return (pixels[..., 0] > 170) & (pixels[..., 1] < 90) & (pixels[..., 2] > 170)


def frames_of(path):
    return list(read_frames(Source(path)))


@pytest.fixture
def apply(run, tiny_onnx, tmp_path):
    Image.new("RGB", (8, 8), (255, 0, 255)).save(tmp_path / "p.png")
    return lambda *more: run("attack", "apply", tmp_path / "p.png", *more, *tiny_onnx, "--out", tmp_path / "out")


@pytest.mark.parametrize("shape", [drawn.SHAPE, (191, 255)])
def test_every_frame_keeps_its_time_and_the_patch_follows_a_wearer_who_is_lost(apply, tmp_path, shape):
    times = np.cumsum([0, *np.random.default_rng(0).integers(30, 130, 23)]).tolist()
    lost = range(9, 15)
    source = write_video(tmp_path / "walk.mkv", walking(24, lost, shape), times)
    status, output, summary = apply(source, "--json")
    assert (status, "Wrote 1 video" in summary) == (0, True)
    before, after = frames_of(source), frames_of(tmp_path / "out" / "walk.mp4")
    assert [frame.time for frame in after] == pytest.approx([frame.time for frame in before], abs=1e-5)
    for number, (clean, worn) in enumerate(zip(before, after, strict=True)):
        assert worn.pixels.shape == (*shape, 3)
        assert np.nonzero(magenta(worn.pixels))[1].mean() == pytest.approx(55 + STEP * number, abs=7)
        assert np.abs(worn.pixels[:30].astype(int) - clean.pixels[:30]).mean() < 3
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["frame"] for line in lines if line["wearers"][0]["outcome"] is None] == list(lost)
    assert {wearer["number"] for line in lines for wearer in line["wearers"]} == {0}


def test_each_video_has_its_own_counts_and_a_damaged_one_adds_none(apply, tmp_path):
    short, long = write_video(tmp_path / "a.mkv", walking(4)), write_video(tmp_path / "b.mkv", walking(9, lost=[5]))
    whole = write_video(tmp_path / "whole.mkv", walking(30)).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    status, output, _ = apply(short, tmp_path / "cut.mkv", long)
    total, first, second, _ = output.splitlines()
    assert status == 2
    assert "Wrote 2 videos" in total and "the patch hides 0 of 12 " in total
    assert first.startswith(f"  {short}, 1 wearer in 4 frames: the patch hides 0 of 4 ")
    assert second.startswith(f"  {long}, 1 wearer in 9 frames: the patch hides 0 of 8 ")


def test_a_video_with_nobody_in_it_is_named_and_not_written(apply, tmp_path):
    empty, walk = write_video(tmp_path / "a.mkv", walking(3, range(3))), write_video(tmp_path / "b.mkv", walking(3))
    status, _, errors = apply(empty, walk)
    assert (status, f"Skipped {empty}, which shows nobody" in errors) == (0, True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b.mp4"]


def test_the_patch_is_worn_only_in_the_time_range(apply, tmp_path):
    source = write_video(tmp_path / "walk.mp4", walking(12))
    assert apply(source, "--start", 0.3, "--end", 0.8, "--largest", "--rendering", "print-like")[0] == 0
    worn = [magenta(frame.pixels).any() for frame in frames_of(tmp_path / "out" / "walk.mp4")]
    assert worn == [False] * 3 + [True] * 5 + [False] * 4


def test_a_video_in_the_output_folder_is_not_overwritten(apply, tmp_path):
    (tmp_path / "out").mkdir()
    source = write_video(tmp_path / "out" / "walk.mp4", walking(3))
    content = source.read_bytes()
    assert apply(source)[0] == 0
    assert (source.read_bytes(), len(frames_of(tmp_path / "out" / "walk-2.mp4"))) == (content, 3)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["walk.mkv", "--start", 5], "give other times"),
        (["walk.mkv", "--start", 2, "--end", 1], "--end later"),
        (["walk.mkv", "--start", "nan"], "--end later"),
        (["walk.mkv", "--clothes", "."], "use --garment"),
        (["p.png", "--end", 1], "times in a video"),
        (["cut.mkv"], "truncated"),
    ],
)
def test_what_cannot_give_a_whole_attacked_video_leaves_none(apply, tmp_path, monkeypatch, arguments, advice):
    monkeypatch.chdir(tmp_path)
    whole = write_video(tmp_path / "walk.mkv", walking(30)).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    status, _, errors = apply(*arguments)
    assert (status, advice in errors, list(tmp_path.glob("out/*"))) == (2, True, [])


@pytest.mark.parametrize("rate", [Fraction(24000, 1001), Fraction(30000, 1001), 25, 2])
def test_a_faithful_video_has_the_exact_rate_and_length(tmp_path, rate):
    with h264_writer(tmp_path / "a.mp4", "mp4", "faithful") as write:
        for number, pixels in enumerate(walking(5)):
            write(pixels, float(number / rate))
    with av.open(tmp_path / "a.mp4") as file:
        [stream] = file.streams
        assert (stream.average_rate, stream.duration * stream.time_base) == (rate, Fraction(5) / rate)


def people(*lefts, score=0.9):
    boxes = [[left, 0, left + 40, 100] for left in lefts]
    return Detections.of(boxes, [score] * len(lefts), [0] * len(lefts), ["person"])


def test_two_who_cross_while_one_is_lost_keep_their_own_tracks():
    frames = [(BLANK, people(300 - 6 * step, *[6 * step] * (not 20 <= step < 31)), step / 10) for step in range(50)]
    for step, wearers in enumerate(follow(frames)):
        assert [wearer.box[0] for wearer in wearers] == pytest.approx([300 - 6 * step, 6 * step], abs=0.1)


def test_someone_who_has_left_or_is_never_sure_wears_nothing():
    frames = [(BLANK, people(*[0] * (step < 5 or step > 40)) + people(200, score=0.3), step / 10) for step in range(45)]
    assert [len(wearers) for wearers in follow(frames)] == [1] * 5 + [0] * 36 + [1] * 4


def test_following_takes_no_more_memory_in_a_longer_video():
    def peak(count):
        tracemalloc.start()
        # One person stays, and another comes every second.
        for _ in follow((BLANK, people(0, 100 * (1 + step // 2)), step / 2) for step in range(count)):
            pass
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(500) < peak(100) + 40_000
