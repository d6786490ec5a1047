"""`watch` on live RTSP streams from a local MediaMTX: its pace and its memory, while streams are killed and stalled.

python scripts/measure_streams.py DETECTOR FOLDER STREAMS SECONDS [OPTIONS OF WATCH...]

Each stream loops another video of FOLDER, forwards and then backwards, so that no cut makes people vanish.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from patchcanary.media.sources import spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from servers import Process, Rtsp, free_port, is_listening, program, wait_for

THERE_AND_BACK = "[0:v]split[there][back];[back]reverse[reversed];[there][reversed]concat"


def feed(video: Path, folder: Path, address: str) -> Process:
    """A process that publishes the video at its own pace, for ever."""
    clip, ffmpeg = folder / video.name, (program("ffmpeg"), "-v", "error")
    encode = "-filter_complex", THERE_AND_BACK, "-c:v", "libx264", "-preset", "veryfast", "-g", "10", "-bf", "0"
    subprocess.run([*ffmpeg, "-t", "30", "-i", video, *encode, clip], check=True)
    publish = "-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", address
    return Process(*ffmpeg, "-re", "-stream_loop", -1, "-i", clip, *publish)


def main(detector: str, footage: str, streams: str, seconds: str, *options: str) -> None:
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        server = stack.enter_context(closing(Rtsp(folder)))
        videos = {server.address(path.stem): path for path in spread(sorted(Path(footage).iterdir()), int(streams))}
        feeds = [stack.enter_context(closing(feed(video, folder, address))) for address, video in videos.items()]
        own = "--detector", detector, "--out", folder, "--metrics-port", port, *options
        stack.enter_context(closing(Process(sys.executable, "-m", "patchcanary", "watch", *videos, *own)))
        wait_for(lambda: is_listening(port))

        def metric(pattern: str) -> list[float]:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
            return [float(value) for value in re.findall(rf"^{pattern}\S* (\S+)$", page, re.M)]

        wait_for(lambda: len(last := metric("patchcanary_last_frame")) == len(feeds) and all(last))
        started, before, memory, longest = time.time(), sum(metric("patchcanary_frames_total")), {}, 0.0
        # The server drops a publisher that stalls, which then has to start anew.
        upsets = [(feeds[0].close, feeds[0].start), (feeds[1].stall, lambda: (feeds[1].close(), feeds[1].start()))] * 2
        steps = [step for at, (upset, end) in enumerate(upsets, 1) for step in ((at / 5, upset), (at / 5 + 0.03, end))]
        while (spent := (time.time() - started) / float(seconds)) < 1:
            time.sleep(1)
            memory[int(spent * 10)] = round(metric("process_resident_memory_bytes")[0] / 1e6)
            longest = max(longest, time.time() - min(metric("patchcanary_last_frame")[2:]))
            if steps and spent > steps[0][0]:
                steps.pop(0)[1]()
        frames = sum(metric("patchcanary_frames_total")) - before
        events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
        result = {
            "frames": frames,
            "unchecked": sum(metric(r'patchcanary_frames_total\S*"unchecked"')),
            "checked_a_second": round(frames / (time.time() - started), 1),
            "longest_pause": round(longest, 2),
            "megabytes": list(memory.values()),
            "events": Counter(f"{event['event']} {event.get('camera', '')}" for event in events),
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
