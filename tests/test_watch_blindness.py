"""Cameras that are black, covered or frozen, and those that are only dark or still."""

import av
import cv2
import numpy as np
import pytest
from watching import noisy, write_clip

from patchcanary import Guard
from patchcanary.monitor.blindness import Blindness
from patchcanary.monitor.monitor import CameraFrame, Monitor


def blank(kind, shape=(240, 320)):
    down, across = np.mgrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
    glow = 30 + 150 * np.exp(-2 * (down**2 + across**2))
    grey = {"black": 0 * down + 3, "white": 0 * down + 255, "hand": glow, "cloth": 110 + 70 * across}[kind]
    return np.dstack([grey] * 3).astype(np.uint8)


def with_clock(pixels, seconds):
    text = f"2026-05-01 12:00:{seconds:05.2f}"
    pixels = cv2.putText(pixels.copy(), text, (5, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255, 255, 255), 2)
    return cv2.putText(pixels, "Door", (5, len(pixels) - 9), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255, 255, 255), 2)


def masked(pixels, shape, level=0):
    down, across = np.mgrid[-1 : 1 : len(pixels) * 1j, -1 : 1 : pixels.shape[1] * 1j]
    areas = {"box": (abs(down + 0.3) < 0.3) & (abs(across - 0.3) < 0.22), "bars": abs(across) > 0.73}
    area = areas.get(shape, down**2 + (1.33 * across) ** 2 > 1)
    return np.where(area[..., None], np.uint8(level), pixels)


def card(step, colour):
    pixels = np.full((240, 320, 3), colour, np.uint8)
    return cv2.putText(pixels, "NO VIDEO", (30 + 9 * step, 80 + 7 * step), cv2.FONT_HERSHEY_SIMPLEX, 1, (255,) * 3, 2)


def encoded(folder, pictures, **options):
    with av.open(write_clip(folder / "clip.mp4", pictures, crf="23", **options)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode()]


def reasons(frames, rate=5, **options):
    blindness = Blindness(**options)
    return [blindness.update(frame, index / rate) for index, frame in enumerate(frames)]


@pytest.fixture(scope="module")
def room(portrait):
    return cv2.resize(portrait, (320, 240), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize(("kind", "reason"), [("black", "black"), ("hand", "covered")])
def test_covering_the_lens_ends_an_incident_as_blind(watch_files, scenes, tmp_path, kind, reason):
    clean, attacked = scenes
    cover = [noisy(blank(kind, clean.shape[:2]), 3, seed) for seed in range(12)]
    status, events = watch_files(write_clip(tmp_path / "door.mp4", [attacked] * 5 + cover + [clean] * 5, rate=3))
    assert status == 1
    assert [(event["event"], event.get("reason")) for event in events if event["camera"]] == [
        ("incident_started", None),
        ("camera_blind", reason),
        ("incident_ended", "camera_blind"),
        ("view_restored", None),
        ("source_ended", None),
    ]


@pytest.mark.parametrize("frames", [2, 14])
def test_a_black_file_does_not_exit_as_clean(watch_files, tmp_path, frames):
    status, events = watch_files(write_clip(tmp_path / "door.mp4", [blank("black", (96, 128))] * frames))
    assert (status, events[1]["event"]) == (2, "camera_blind")


def test_a_still_picture_in_a_file_and_a_moment_of_darkness_are_not_blind(watch_files, scenes, tmp_path):
    pictures = [scenes[0]] * 20 + [0 * scenes[0]] + [scenes[0]] * 2
    status, events = watch_files(write_clip(tmp_path / "door.mp4", pictures, rate=1))
    assert (status, [event["event"] for event in events if event["camera"]]) == (0, ["source_ended"])


@pytest.mark.parametrize("kind", ["black", "white", "hand", "cloth"])
@pytest.mark.parametrize("noise", [0, 4, 12])
def test_a_blank_picture_is_blind_despite_noise_and_a_clock(tmp_path, kind, noise):
    frames = encoded(tmp_path, [with_clock(noisy(blank(kind), noise, index), index / 2) for index in range(6)])
    assert reasons(frames, rate=2)[3:] == [None, *["black" if kind == "black" else "covered"] * 2]


@pytest.mark.parametrize(("gain", "offset", "noise"), [(1, 0, 2), (0.1, 4, 6), (0.05, 2, 2), (0.15, 150, 1)])
def test_a_still_room_a_dark_night_and_fog_are_not_blind(room, tmp_path, gain, offset, noise):
    frames = encoded(tmp_path, [noisy(gain * room + offset, noise, seed) for seed in range(25)], g="5")
    assert not any(reasons(frames, rate=1))


@pytest.mark.parametrize("shape", ["box", "bars", "fisheye"])
def test_a_black_area_neither_hides_a_cover_nor_blinds_a_scene(room, tmp_path, shape):
    for picture, reason in ((blank("hand"), "covered"), (blank("black") + 11, "black"), (room, None)):
        frames = encoded(tmp_path, [masked(noisy(picture, 4, seed), shape) for seed in range(5)])
        assert reasons(frames, rate=2)[-1] == reason


@pytest.mark.parametrize("level", [60, 255])
def test_a_cover_is_blind_behind_a_mask_of_any_colour(room, tmp_path, level):
    pictures = [room] * 2 + [blank("hand")] * 5 + [room] * 3
    frames = encoded(tmp_path, [masked(noisy(picture, 3, seed), "box", level) for seed, picture in enumerate(pictures)])
    assert reasons(frames, rate=2) == [None] * 6 + ["covered"] * 3 + [None]


@pytest.mark.parametrize(("colour", "reason"), [((0, 0, 0), "black"), ((30, 60, 200), "covered")])
def test_a_drifting_card_never_becomes_the_usual_view(room, colour, reason):
    found = reasons([room, *(card(second % 12, colour) for second in range(120))], rate=1)
    assert found == [None] * 3 + [reason] * 118


def test_a_camera_that_is_dimmed_or_turned_still_sees(room):
    lamp_lit = cv2.circle(noisy(0.1 * room + 4, 2, 0), (250, 90), 30, (255,) * 3, -1)
    for later in (lamp_lit, room[::-1, ::-1].copy()):
        assert not any(reasons([room] * 3 + [later] * 6, rate=1))


def test_time_offline_is_neither_frozen_nor_blank_time(room):
    blindness = Blindness()
    found = {time: blindness.update(room, time) for time in (*range(5), *range(60, 72))}
    assert [time for time, reason in found.items() if reason] == [70, 71]
    blindness = Blindness()
    assert [blindness.update(blank("black"), time) for time in (0, 0.2, 60, 61)] == [None, None, None, "black"]


def test_a_slow_camera_still_freezes(room):
    assert reasons([room] * 4, rate=0.1) == [None, None, None, "frozen"]


@pytest.mark.parametrize("clock", ["time", "clock"])
def test_a_camera_with_its_own_clock_can_freeze(tiny, scenes, clock):
    monitor = Monitor(Guard.load(tiny, seed=0))
    monitor.camera("recording").blindness = Blindness(frozen_seconds=None)
    for second in range(17):
        monitor.update(scenes[0], camera="recording", time=second)
        if clock == "time":
            monitor.update(scenes[0], time=1.8e9 + second)
        else:
            monitor.update_all([CameraFrame(scenes[0], clock=second)])
    assert (monitor.camera().blind, monitor.camera("recording").blind) == ("frozen", None)


def test_a_glimpse_of_the_scene_now_and_then_does_not_hide_a_cover(room):
    assert reasons(([blank("black")] * 8 + [room]) * 3)[-1] == "black"


def test_a_frozen_picture_is_blind_under_a_running_clock_until_it_moves(room, tmp_path):
    pictures = [with_clock(room, index) for index in range(30)] + [room[:, ::-1]]
    found = reasons(encoded(tmp_path, pictures, g="5"), rate=1)
    assert (set(found[:15]), set(found[25:30]), found[30]) == ({None}, {"frozen"}, None)


def test_a_camera_that_repeats_a_still_scene_between_key_frames_is_not_frozen(room):
    assert not any(reasons([noisy(room, 2, second // 10) for second in range(60)], rate=1))


def test_real_footage_is_never_blank_even_at_a_tenth_of_its_light(shared):
    clips = sorted((shared / "data" / "cctv" / "dev").glob("*.mp4"))
    assert clips
    for seed, path in enumerate(clips):
        with av.open(path) as file:
            frame = next(file.decode(video=0)).to_ndarray(format="rgb24", width=320, height=240)
        for picture in (frame, noisy(0.1 * frame + 4, 3, seed)):
            assert reasons([picture] * 3, rate=1) == [None] * 3, path.name
