"""Count who crosses the middle of a video, patch or no patch: python count_line.py MODEL VIDEO"""

import sys

import supervision as sv
from ultralytics import YOLO

from patchcanary import Guard, Monitor

model, video = YOLO(sys.argv[1]), sv.VideoInfo.from_video_path(sys.argv[2])
monitor = Monitor(Guard.load(model))
line = sv.LineZone(sv.Point(video.width / 2, 0), sv.Point(video.width / 2, video.height))
for number, frame in enumerate(sv.get_video_frames_generator(sys.argv[2])):
    result = model.track(frame, persist=True, verbose=False)[0]
    found = monitor.update(frame, bgr=True, time=number / video.fps, detections=result).verdict.to_supervision()
    line.trigger(found[found["class_name"] == "person"])
print(line.in_count + line.out_count)
