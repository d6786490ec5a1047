import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from patchcanary import BadImageError
from patchcanary.media.images import as_pixels, read_picture
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.photos import load_photos, split_photos
from patchcanary.media.sources import Frame, Source, find_sources, read_frames


@pytest.fixture
def photo(portrait):
    return np.ascontiguousarray(portrait[::4, ::4])


def frames_of(path):
    return list(read_frames(Source(path)))


def write_video(path, frames, times_ms=None, rotation=0, options=None):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4", rate=10, options={"b": "4M"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 10 if times_ms is None else 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = index if times_ms is None else times_ms[index], stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def moving(photo, count):
    return [np.roll(photo, 3 * index, 1) for index in range(count)]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_rotation_is_applied(tmp_path, photo, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photo)).save(tmp_path / f"a{suffix}", exif=exif, quality=95)
    for given in (tmp_path / f"a{suffix}", Image.open(tmp_path / f"a{suffix}")):
        assert np.abs(as_pixels(given).astype(int) - photo).mean() < 5


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("white", [65535, 4095, 1023])
def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path, photo, suffix, white):
    grey = photo[..., 1]
    Image.fromarray(np.rint(grey * (white / 255)).astype(np.uint16)).save(tmp_path / f"a{suffix}")
    assert np.array_equal(as_pixels(tmp_path / f"a{suffix}"), grey[..., None].repeat(3, 2))


@pytest.mark.parametrize(
    ("mode", "suffix", "tolerance"),
    [("L", ".png", 0), ("LA", ".png", 0), ("P", ".png", 4), ("RGBA", ".png", 0), ("CMYK", ".jpg", 4)],
)
def test_every_colour_mode_reads_as_rgb(tmp_path, photo, mode, suffix, tolerance):
    photo = photo[..., [1, 1, 1]] if mode.startswith("L") else photo
    Image.fromarray(photo).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a{suffix}", quality=98)
    assert np.abs(as_pixels(tmp_path / f"a{suffix}").astype(int) - photo).mean() <= tolerance


def test_arrays_and_tensors_give_the_same_pixels(photo):
    tensor = torch.from_numpy(photo).permute(2, 0, 1)
    for given in (photo, photo / 255, photo.astype(np.uint16) * 257, tensor, tensor / 255, Image.fromarray(photo)):
        assert np.array_equal(as_pixels(given), photo)
    assert np.array_equal(as_pixels(photo[..., ::-1], bgr=True), photo)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.full((8, 8, 3), 200.0), "0..1"),
        (np.full((8, 8, 3), np.nan), "0..1"),
        (np.zeros((8, 8, 3), np.int64), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "channels"),
        (np.zeros((0, 8, 3), np.uint8), "channels"),
        (None, "NoneType"),
    ],
)
def test_ambiguous_arrays_are_refused(array, cause):
    with pytest.raises(BadImageError, match=cause):
        as_pixels(array)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp"])
def test_a_file_cut_anywhere_is_an_error_not_a_picture(tmp_path, photo, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(photo).save(path)
    whole = path.read_bytes()
    for length in [0, *np.random.default_rng(0).integers(1, len(whole) - 64, 15)]:
        path.write_bytes(whole[:length])
        [frame] = frames_of(path)
        assert frame.pixels is None
        assert frame.error


@pytest.mark.parametrize("side", [9_500, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    assert "80 megapixels" in frames_of(tmp_path / "a.png")[0].error


def test_a_bad_file_never_reaches_ultralytics_installer(tmp_path, monkeypatch):
    checks = pytest.importorskip("ultralytics.utils.checks")
    asked = []
    monkeypatch.setattr(checks, "check_requirements", asked.append)
    (tmp_path / "a.jpg").write_text("not a picture")
    assert "damaged" in frames_of(tmp_path / "a.jpg")[0].error
    assert not asked


def test_every_page_of_a_tiff_is_read(tmp_path, photo):
    first, *rest = map(Image.fromarray, moving(photo, 3))
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    assert np.array_equal([frame.pixels for frame in frames_of(tmp_path / "a.tif")], moving(photo, 3))
    with pytest.raises(BadImageError, match="3 frames"):
        as_pixels(tmp_path / "a.tif")


def test_transparency_shapes_a_patch(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "a.png")
    Image.new("RGBA", (4, 4), (255, 0, 0, 255)).save(tmp_path / "b.png")
    assert read_picture(tmp_path / "a.png")[:, 0, 0].tolist() == [1, 0, 0, 0]
    assert read_picture(tmp_path / "b.png")[:, 0, 0].tolist() == [1, 0, 0]


def test_folders_and_globs_find_each_file_once(tmp_path):
    folder = tmp_path / "mes photos [2024]"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "loop").symlink_to(folder)
    for name in ("été 1.JPG", "._été 1.JPG", "notes.txt", "phone.HEIC", "sub/b.mp4"):
        (folder / name).touch()
    found = find_sources([folder, tmp_path / "*" / "*.JPG"])
    assert [source.path.name for source in found] == ["phone.HEIC", "été 1.JPG", "b.mp4"]


def test_a_name_that_leads_nowhere_is_an_error(tmp_path):
    errors = [source.error for source in find_sources([tmp_path, tmp_path / "*.png", ""])]
    assert errors == ["no images or videos there", "no such file or folder", "the name is empty"]
    [url] = find_sources(["rtsp://admin:hunter2@127.0.0.1/live"])
    assert url.error
    assert "hunter2" not in repr(url)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_videos_rotation_tag_is_applied(tmp_path, photo, turns):
    stored = np.ascontiguousarray(np.rot90(photo, -turns))
    frames = frames_of(write_video(tmp_path / "a.mp4", [stored] * 2, rotation=90 * turns))
    assert np.abs(frames[0].pixels.astype(int) - photo).mean() < 8


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_variable_frame_rate_keeps_real_times(tmp_path, photo, suffix):
    frames = frames_of(write_video(tmp_path / f"a{suffix}", moving(photo, 4), [0, 100, 700, 2500]))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.7, 2.5])


@pytest.mark.parametrize(("suffix", "options"), [(".mp4", {"movflags": "faststart"}), (".avi", None), (".mkv", None)])
def test_a_truncated_video_gives_its_frames_and_then_an_error(tmp_path, photo, suffix, options):
    path = write_video(tmp_path / f"a{suffix}", moving(photo, 40), options=options)
    assert [frame.error for frame in frames_of(path)] == [None] * 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    *read, last = frames_of(path)
    assert 0 < len(read) < 40
    assert last.error


def test_video_is_sampled_by_time_and_split_in_stretches(tmp_path, photo):
    photos = load_photos([write_video(tmp_path / "a.mp4", moving(photo, 40))], lambda pixels: pixels)
    assert [it.index for it in photos] == list(range(0, 40, 5))
    training, aside = split_photos(photos)
    assert max(it.index for it in aside) < min(it.index for it in training)


def test_copies_of_a_photo_count_once(tmp_path, photo):
    for name in "ab":
        Image.fromarray(photo).save(tmp_path / f"{name}.png")
    assert len(load_photos([tmp_path], lambda pixels: pixels)) == 1


def test_outputs_never_replace_a_file(tmp_path, photo):
    (tmp_path / "a.png").write_text("an input")
    frame, folder = Frame(Source(tmp_path / "a.png"), 0), OutputFolder(tmp_path)
    assert [folder.save(frame, {".png": photo})[0].name for _ in range(2)] == ["a-2.png", "a-3.png"]
    assert (tmp_path / "a.png").read_text() == "an input"


def test_a_damaged_stretch_of_video_is_not_passed_off_as_frames(tmp_path, portrait):
    path = write_video(tmp_path / "a.mp4", moving(portrait, 20))
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 300] = bytes(300)
    path.write_bytes(content)
    frames = frames_of(path)
    assert frames[0].pixels is not None
    assert any("damaged" in frame.error for frame in frames if frame.error)


def test_a_cut_file_is_an_error_even_if_the_host_told_pillow_otherwise(tmp_path, photo, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    Image.fromarray(photo).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-900])
    assert "truncated" in frames_of(tmp_path / "a.jpg")[0].error


def test_an_impossible_name_does_not_stop_the_rest(tmp_path):
    (tmp_path / "a.jpg").touch()
    assert [bool(source.error) for source in find_sources(["x" * 5000, tmp_path])] == [True, False]


def test_a_cut_video_is_an_error_even_if_its_times_start_late(tmp_path, photo):
    times = [30_000 + 100 * index for index in range(40)]
    path = write_video(tmp_path / "a.mp4", moving(photo, 40), times, options={"movflags": "faststart"})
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
