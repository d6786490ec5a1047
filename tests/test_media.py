import io
import os
import struct
import zlib
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from clips import moving, write_video
from PIL import Image

from patchcanary import BadImageError
from patchcanary.media.images import as_pixels, read_picture
from patchcanary.media.outputs import OutputFolder
from patchcanary.media.sources import FileFrame, Source, find_sources, load_photos, read_frames


@pytest.fixture
def photo(portrait):
    return np.ascontiguousarray(portrait[::4, ::4])


def frames_of(path):
    return list(read_frames(Source(path)))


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
    assert read_picture(tmp_path / "a.png")[0, 0].tolist() == [255, 0, 0, 0]
    assert read_picture(tmp_path / "b.png")[0, 0].tolist() == [255, 0, 0]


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


def test_copies_of_a_photo_count_once(tmp_path, photo):
    for name in "ab":
        Image.fromarray(photo).save(tmp_path / f"{name}.png")
    assert len(load_photos([tmp_path], lambda pixels: pixels)) == 1


def test_outputs_never_replace_a_file(tmp_path, photo):
    (tmp_path / "a.png").write_text("an input")
    frame, folder = FileFrame(Source(tmp_path / "a.png"), 0), OutputFolder(tmp_path)
    assert [folder.save(frame, {".png": photo})[0].name for _ in range(2)] == ["a-2.png", "a-3.png"]
    assert (tmp_path / "a.png").read_text() == "an input"


def test_a_cut_file_is_an_error_even_if_the_host_told_pillow_otherwise(tmp_path, photo, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    Image.fromarray(photo).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-900])
    assert "truncated" in frames_of(tmp_path / "a.jpg")[0].error


def test_an_impossible_name_does_not_stop_the_rest(tmp_path):
    (tmp_path / "a.jpg").touch()
    assert [bool(source.error) for source in find_sources(["x" * 5000, tmp_path])] == [True, False]


def jpeg_of(pixels, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_colour_in_a_sixteen_bit_file_keeps_its_contrast(tmp_path, photo, seen, suffix, bits):
    path = tmp_path / f"a{suffix}"
    cv2.imwrite(str(path), np.rint(photo[..., ::-1] * ((2**bits - 1) / 255)).astype(np.uint16))
    assert np.array_equal(seen(path)[0].image, photo)
    assert np.array_equal(as_pixels(Image.open(path)), photo)


def test_a_deep_colour_png_is_turned_upright(tmp_path, photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = cv2.imencode(".png", np.rot90(photo)[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    chunk = b"eXIf" + exif.tobytes()[6:]
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(content[:33] + framed + content[33:])
    assert np.array_equal(as_pixels(tmp_path / "a.png"), photo)


@pytest.mark.parametrize(
    ("suffix", "dtype", "offset", "gain", "hot_pixel"),
    [
        (".png", np.uint16, 7400, 3, None),
        (".png", np.uint16, 29_000, 1, 65_535),
        (".tif", np.int32, -40, 1, None),
        (".tif", np.float32, 293.15, 0.05, None),
    ],
)
def test_a_thermal_picture_is_stretched(tmp_path, photo, seen, suffix, dtype, offset, gain, hot_pixel):
    grey = photo[..., 1].astype(float)
    values = (offset + gain * grey).astype(dtype)
    values[0, 0] = hot_pixel or values[0, 0]
    Image.fromarray(values).save(tmp_path / f"a{suffix}")
    assert np.abs(seen(tmp_path / f"a{suffix}")[0].image[..., 1] - grey).mean() < 5


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(0.33, 1), (0.9, 1), (0.4, 0.6)])
def test_a_jpeg_with_zeros_for_data_is_unchecked(tmp_path, photo, seen, progressive, start, stop):
    content = np.frombuffer(jpeg_of(photo, progressive=progressive), np.uint8).copy()
    content[int(start * len(content)) : int(stop * len(content))] = 0
    (tmp_path / "a.jpg").write_bytes(content.tobytes())
    [verdict] = seen(tmp_path / "a.jpg")
    assert verdict.status == "unchecked"
    with pytest.raises(BadImageError):
        as_pixels(Image.open(tmp_path / "a.jpg"))


@pytest.mark.parametrize(
    "change",
    [
        lambda whole: whole + bytes(4096),
        lambda whole: whole + b"a phone's motion photo" * 100,
        lambda whole: whole[:-2] + bytes(8) + whole[-2:],
        lambda whole: whole[:11] + b"\x09" + whole[12:],  # A JFIF version that does not exist.
    ],
)
def test_a_whole_jpeg_with_a_cameras_quirks_is_read(tmp_path, photo, change):
    (tmp_path / "a.jpg").write_bytes(change(jpeg_of(photo)))
    assert np.abs(as_pixels(tmp_path / "a.jpg").astype(int) - photo).mean() < 5


def test_files_are_known_by_their_content(tmp_path, photo, seen):
    even = moving(photo[:128, :128], 2)
    (tmp_path / "snapshot").write_bytes(jpeg_of(photo))
    (tmp_path / "cam.jpg.1").write_bytes(jpeg_of(photo))
    (tmp_path / "photo.mp4").write_bytes(jpeg_of(photo))
    (tmp_path / "frames.jpg").write_bytes(b"".join(map(jpeg_of, even)))
    write_video(tmp_path / "door.bin", even, codec="libx264", format="h264")
    write_video(tmp_path / "clip.png", even, format="mp4")
    Image.fromarray(photo).save(tmp_path / "old.pcx")
    Image.fromarray(photo).save(tmp_path / "thumbnail.dng", "TIFF")
    for name in ("notes.txt", "labels.json", "README", "data.yaml"):
        (tmp_path / name).write_text("0 0.5 0.5 0.2 0.2\n" * 100)
    (tmp_path / "weights.pt").write_bytes(np.random.default_rng(0).bytes(50_000))
    os.mkfifo(tmp_path / "pipe")
    verdicts = seen(tmp_path)
    checked = Counter(Path(verdict.source).name for verdict in verdicts if verdict.status != "unchecked")
    assert checked == {"snapshot": 1, "cam.jpg.1": 1, "photo.mp4": 1, "frames.jpg": 2, "door.bin": 2, "clip.png": 2}
    assert [Path(verdict.source).name for verdict in verdicts if verdict.status == "unchecked"] == [
        "old.pcx",
        "thumbnail.dng",
    ]
