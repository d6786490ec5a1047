"""`watch` on live RTSP streams from a local MediaMTX: its pace and its memory, while streams are killed and stalled.

python scripts/measure_streams.py DETECTOR VIDEO STREAMS SECONDS [OPTIONS OF WATCH...]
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

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from servers import Process, Rtsp, free_port, is_listening, program, wait_for


def main(detector: str, video: str, streams: str, seconds: str, *options: str) -> None:
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        server, clip = stack.enter_context(closing(Rtsp(folder))), folder / "clip.mp4"
        encode = "-t", "30", "-c:v", "libx264", "-preset", "veryfast", "-g", "10", "-bf", "0"
        subprocess.run([program("ffmpeg"), "-v", "error", "-i", video, *encode, clip], check=True)
        addresses = [server.address(f"s{number}") for number in range(int(streams))]
        feed = (
            program("ffmpeg"),
            "-re",
            "-stream_loop",
            -1,
            "-i",
            clip,
            "-c",
            "copy",
            "-f",
            "rtsp",
            "-rtsp_transport",
            "tcp",
        )
        feeds = [stack.enter_context(closing(Process(*feed, address))) for address in addresses]
        own = "--detector", detector, "--out", folder, "--metrics-port", port, *options
        stack.enter_context(closing(Process(sys.executable, "-m", "patchcanary", "watch", *addresses, *own)))
        wait_for(lambda: is_listening(port))

        def sample() -> tuple[list[float], list[float], float]:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
            names = (
                "patchcanary_frames_total",
                "patchcanary_last_frame_timestamp_seconds",
                "process_resident_memory_bytes",
            )
            frames, last, [memory] = (
                [float(value) for value in re.findall(rf"^{name}\S* (\S+)$", page, re.M)] for name in names
            )
            return frames, last, memory / 1e6

        wait_for(lambda: len(last := sample()[1]) == len(feeds) and all(last))
        started, before, memory, longest = time.time(), sum(sample()[0]), {}, 0.0
        # The server drops a publisher that stalls, which then has to start anew.
        upsets = [(feeds[0].close, feeds[0].start), (feeds[1].stall, lambda: (feeds[1].close(), feeds[1].start()))] * 2
        steps = [step for at, (upset, end) in enumerate(upsets, 1) for step in ((at / 5, upset), (at / 5 + 0.03, end))]
        while (spent := (time.time() - started) / float(seconds)) < 1:
            time.sleep(0.5)
            frames, last, memory[int(spent * 10)] = sample()
            longest = max(longest, time.time() - min(last[2:]))
            if steps and spent > steps[0][0]:
                steps.pop(0)[1]()
        events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
        result = {"checked_a_second": round((sum(frames) - before) / (time.time() - started), 1)}
        result |= {"longest_pause": round(longest, 2), "megabytes": [round(megabytes) for megabytes in memory.values()]}
        print(json.dumps(result | {"events": Counter(event["event"] for event in events)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
