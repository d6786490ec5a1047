import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from clips import moving, with_packet_changed, write_video

from patchcanary.media.sources import Source, load_photos, read_frames, split_photos
from patchcanary.media.video import decode_video, h264_writer


@pytest.fixture
def photo(portrait):
    return np.ascontiguousarray(portrait[:512:4, :384:4])


def frames_of(path):
    return list(read_frames(Source(path)))


def difference(pixels, photo):
    assert pixels.shape == photo.shape
    return np.abs(pixels.astype(int) - photo).mean()


def assert_damage_is_reported(whole, damaged):
    """Each frame is either just as in the whole file, or has an error. The last, after a key frame, is read."""
    right = {round(frame.time, 2): frame.pixels for frame in frames_of(whole)}
    frames = frames_of(damaged)
    assert len(frames) >= len(right) - 1
    assert all(frame.error or np.array_equal(frame.pixels, right[round(frame.time, 2)]) for frame in frames)
    assert frames[-1].error is None


def test_a_title_that_is_not_utf_8_does_not_stop_a_video(tmp_path, photo):
    def name(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "Entr?e"

    path = write_video(tmp_path / "a.avi", moving(photo, 3), prepare=name)
    assert b"Entr?e" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Entr?e", "Entrée".encode("latin-1")))
    assert [frame.error for frame in frames_of(path)] == [None] * 3


def test_a_codec_that_is_unknown_is_named_as_the_cause(tmp_path, photo):
    path = write_video(tmp_path / "a.avi", moving(photo, 3), codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"ZZZZ"))
    assert [frame.error for frame in frames_of(path)] == ["the video's codec cannot be decoded: save it as H.264"]


@pytest.mark.filterwarnings("error")
def test_a_video_named_like_a_protocol_is_written_and_read_with_no_warning(tmp_path, photo, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h264_writer(path := Path("pipe:1.mp4"), "mp4") as write:
        for seconds, pixels in enumerate(moving(photo, 3)):
            write(pixels, seconds)
    assert [frame.error for frame in frames_of(path)] == [None] * 3


def zeroed(content):
    start, stop = len(content) // 2, len(content) * 3 // 4
    return content[:start] + bytes(stop - start) + content[stop:]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
@pytest.mark.parametrize("change", [lambda _: None, zeroed], ids=["lost", "zeroed"])
def test_no_frame_that_builds_on_a_bad_packet_passes_as_whole(tmp_path, photo, codec, change):
    whole = write_video(tmp_path / "whole.mkv", moving(photo, 25), codec=codec)
    assert [frame.error for frame in frames_of(whole)] == [None] * 25
    for number in (1, 2, 5, 10, 13):
        assert_damage_is_reported(whole, with_packet_changed(whole, tmp_path / "a.mkv", number, change))


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_transport_stream_that_lost_a_network_packet(tmp_path, photo, codec):
    whole = write_video(tmp_path / "whole.ts", moving(photo, 35), codec=codec)
    content = whole.read_bytes()
    for number in np.random.default_rng(0).integers(4, len(content) // 188 // 2, 12):
        (tmp_path / "a.ts").write_bytes(content[: 188 * number] + content[188 * (number + 1) :])
        assert_damage_is_reported(whole, tmp_path / "a.ts")


def test_frames_after_a_lost_packet_are_unchecked_and_not_left_out(tmp_path, photo, seen):
    whole = write_video(tmp_path / "whole.mkv", moving(photo, 12), codec="libx265", options={"bf": "0"})
    verdicts = seen(with_packet_changed(whole, tmp_path / "a.mkv", 5, lambda _: None))
    assert [verdict.status == "unchecked" for verdict in verdicts] == [False] * 5 + [True] * 4 + [False] * 2


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_camera_that_skips_frames_before_encoding_is_not_damaged(tmp_path, photo, codec):
    times = [100 * index for index in range(30) if index not in (7, 15, 16)]
    frames = frames_of(write_video(tmp_path / "a.mp4", moving(photo, 27), times, codec=codec))
    assert [frame.error for frame in frames] == [None] * 27


def test_a_lost_key_frame_is_found_when_the_next_frame_repeats_the_last_number(tmp_path, photo):
    # x264 counts frames modulo 16, so the frames on both sides of the key frame at 18 have the number 1.
    whole = write_video(tmp_path / "whole.mkv", moving(photo, 38), codec="libx264", options={"g": "18", "bf": "0"})
    frames = frames_of(with_packet_changed(whole, tmp_path / "a.mkv", 18, lambda _: None))
    assert [bool(frame.error) for frame in frames] == [False] * 18 + [True] * 17 + [False] * 2


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
@pytest.mark.parametrize("pyramid", ["none", "normal"])
def test_frames_that_nothing_needs_are_skipped_and_the_rest_are_unchanged(tmp_path, photo, suffix, pyramid):
    options = {"g": "30", "x264-params": f"bframes=5:b-adapt=0:b-pyramid={pyramid}"}
    path = write_video(tmp_path / f"a{suffix}", moving(photo, 60), codec="libx264", options=options)
    every, given = list(decode_video(path)), list(decode_video(path, fps=2))
    assert len(every) == 60 and len(given) <= 46 and given[-1].index == 59
    assert np.diff([frame.index for frame in given]).max() <= 3
    for frame in given:
        assert frame.position == pytest.approx(every[frame.index].position)
        assert np.array_equal(frame.pixels(), every[frame.index].pixels())
    assert len(list(decode_video(path, fps=6))) == 60


def test_skipping_frames_hides_no_damage(tmp_path, photo):
    options = {"x264-params": "bframes=3:b-adapt=0"}
    whole = write_video(tmp_path / "whole.mkv", moving(photo, 25), codec="libx264", options=options)
    right = {frame.time: frame.pixels() for frame in decode_video(whole)}
    for number in range(1, 16):
        frames = list(decode_video(with_packet_changed(whole, tmp_path / "a.mkv", number, lambda _: None), fps=2))
        assert all(frame.damage or np.array_equal(frame.pixels(), right[frame.time]) for frame in frames)
        assert not frames[-1].damage


def test_an_end_marker_inside_the_last_frame_is_not_damage(tmp_path, photo):
    def with_end_marker(content):
        unit = content[4:] + b"\0\0\0\1\x0a"
        return len(unit).to_bytes(4) + unit

    whole = write_video(tmp_path / "whole.mp4", moving(photo, 3), codec="libx264")
    assert [frame.error for frame in frames_of(with_packet_changed(whole, tmp_path / "a.mp4", 2, with_end_marker))] == [
        None
    ] * 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_videos_display_matrix_is_applied(tmp_path, photo, seen, turns, mirrored):
    stored = np.ascontiguousarray(np.rot90(photo[:, ::-1] if mirrored else photo, -turns))
    # The matrix of ISO 14496-12 maps a stored (x, y), with y down, to (x, y) @ matrix.
    matrix = np.linalg.matrix_power([[0, -1], [1, 0]], turns) @ np.diag([-1 if mirrored else 1, 1])
    content = bytearray(write_video(tmp_path / "a.mp4", [stored]).read_bytes())
    start = content.index(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", *(65536 * matrix[0]), 0, *(65536 * matrix[1]))
    (tmp_path / "a.mp4").write_bytes(content)
    assert difference(seen(tmp_path / "a.mp4")[0].image, photo) < 8


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("aspect", [Fraction(2), Fraction(1, 2)])
def test_pixels_that_are_not_square_are_stretched(tmp_path, photo, seen, suffix, aspect):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = aspect

    stored = np.ascontiguousarray(photo[:, ::2] if aspect > 1 else photo[::2])
    [verdict] = seen(write_video(tmp_path / f"a{suffix}", [stored], codec="libx264", prepare=prepare))
    assert difference(verdict.image, photo) < 20


def test_a_thermal_video_is_stretched(tmp_path, photo, seen):
    def prepare(stream):
        stream.pix_fmt = "gray16le"

    grey = photo[..., 1]
    path = write_video(tmp_path / "a.mkv", [7400 + 3 * grey.astype(np.uint16)], codec="ffv1", prepare=prepare)
    assert difference(seen(path)[0].image[..., 1], grey) < 5


@pytest.mark.parametrize(("matrix", "is_read"), [(10, True), (14, False)])
def test_an_odd_colour_matrix_is_read_or_named(tmp_path, photo, seen, matrix, is_read):
    def prepare(stream):
        stream.codec_context.colorspace = matrix

    verdicts = seen(write_video(tmp_path / "a.mp4", [photo] * 2, codec="libx264", prepare=prepare))
    assert len(verdicts) == 2
    assert all(
        difference(verdict.image, photo) < 10 if is_read else "colour matrix 14" in verdict.error
        for verdict in verdicts
    )


def test_timestamps_that_wrap_are_not_a_truncation(tmp_path, photo, seen):
    times = [round(2**33 / 90) - 700 + 100 * index for index in range(15)]
    path = write_video(tmp_path / "a.ts", moving(photo, 15), times, codec="libx264")
    assert [verdict.error for verdict in seen(path)] == [None] * 15
    assert [kept.index for kept in load_photos([path], lambda pixels: pixels)] == [0, 5, 10]


def test_recordings_that_were_joined_are_read_whole(tmp_path, photo):
    halves = [
        write_video(tmp_path / "a.ts", moving(pixels, 15), codec="libx264").read_bytes() for pixels in (photo, ~photo)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(halves))
    frames = frames_of(tmp_path / "a.ts")
    assert [frame.error for frame in frames] == [None] * 30
    assert [frame.position for frame in frames[13:17]] == pytest.approx([1.3, 1.4, 1.44, 1.54])
    assert [kept.index for kept in load_photos([tmp_path / "a.ts"], lambda pixels: pixels)] == [0, 5, 10, 16, 21, 26]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_variable_frame_rate_keeps_real_times(tmp_path, photo, suffix):
    frames = frames_of(write_video(tmp_path / f"a{suffix}", moving(photo, 4), [0, 100, 700, 2500]))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.7, 2.5])


@pytest.mark.parametrize(("suffix", "options"), [(".mp4", {"movflags": "faststart"}), (".avi", None), (".mkv", None)])
def test_a_truncated_video_gives_its_frames_and_then_an_error(tmp_path, photo, suffix, options):
    path = write_video(tmp_path / f"a{suffix}", moving(photo, 40), muxing=options)
    assert [frame.error for frame in frames_of(path)] == [None] * 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    *read, last = frames_of(path)
    assert 0 < len(read) < 40
    assert last.error


def test_video_is_sampled_by_time_and_split_in_stretches(tmp_path, photo):
    photos = load_photos([write_video(tmp_path / "a.mp4", moving(photo, 40))], lambda pixels: pixels)
    assert [kept.index for kept in photos] == list(range(0, 40, 5))
    training, aside = split_photos(photos)
    assert max(kept.index for kept in aside) < min(kept.index for kept in training)


def test_a_cut_video_is_an_error_even_if_its_times_start_late(tmp_path, photo):
    times = [30_000 + 100 * index for index in range(40)]
    path = write_video(tmp_path / "a.mp4", moving(photo, 40), times, muxing={"movflags": "faststart"})
    assert [frame.error for frame in frames_of(path)] == [None] * 40
    with av.open(str(path)) as container:
        end = [packet.pos for packet in container.demux()][20]
    path.write_bytes(path.read_bytes()[:end])
    assert "truncated" in frames_of(path)[-1].error


def test_a_video_that_was_trimmed_without_recoding_is_whole(tmp_path, photo):
    content = bytearray(write_video(tmp_path / "a.mp4", moving(photo, 100)).read_bytes())
    length = slice(content.index(b"elst") + 12, content.index(b"elst") + 16)
    content[length] = (int.from_bytes(content[length]) // 2).to_bytes(4)
    (tmp_path / "a.mp4").write_bytes(content)
    assert [frame.error for frame in frames_of(tmp_path / "a.mp4")] == [None] * 50
