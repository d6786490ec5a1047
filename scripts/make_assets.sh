#!/bin/sh
# Remake what ships in src/patchcanary/assets: sh scripts/make_assets.sh DATA MODELS [STEP...]
#
# DATA holds coco/images/train, voc, people, and fashion/images/dev with its clothes masks in fashion/masks/dev.
# MODELS holds yolov8n.pt and yolo11n.pt. The steps are those below, and each uses what the ones before it made.
# The segmenter and the starters train on from the files that ship. Minutes are of one core that has bfloat16, and
# training that is limited by time does not repeat bit for bit.
set -eu
data=${1:?give the data folder} models=${2:?give the models folder}
shift 2
assets=$(dirname "$0")/../src/patchcanary/assets
yolo=$models/yolov8n.pt
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

on_photos() {
    "$@" "$data/coco/images/train" "$data/voc" "$data/people"
}

with_fashion() {
    on_photos "$@" "$data/fashion/images/dev"
}

patches() {
    patchcanary attack train-generator "$data/coco/images/train" --minutes 1.5 --out "$work/generator.safetensors"
    rm "$assets"/patches/*.png
    on_photos python "$(dirname "$0")/make_patches.py" "$models" "$work/generator.safetensors"
}

graph() {
    python -c 'from patchcanary.training import segmenter; segmenter.export_graph(segmenter.SEGMENTER_GRAPH)'
}

segmenter() {
    with_fashion patchcanary train-segmenter --detector "$yolo" --clothes "$data/fashion/masks/dev" --minutes 22 \
        --start "$assets/segmenter.safetensors" --out "$assets/segmenter.safetensors"
}

# Trains the probes of the starter $1 for $2 minutes, and calibrates them beside the shipped segmenter.
starter() {
    file=$assets/starters/$1.guard minutes=$2
    shift 2
    with_fashion patchcanary fit "$@" --start "$file" --out "$file" --minutes "$minutes" --seed 0 \
        --segmenter "$assets/segmenter.safetensors" --keep-segmenter --clothes "$data/fashion/masks/dev"
    chmod a+r "$file"
}

starters() {
    starter yolov8n 12 --detector "$yolo" --max-photos 1129 --false-alarms 0.007
    # The scoring is fitted with those probes, and the thresholds must then be set again.
    python "$(dirname "$0")/make_scoring.py" "$data" "$yolo" "$work/scoring"
    starter yolov8n 0 --detector "$yolo" --max-photos 1129
    starter detr-resnet-50 10 --max-photos 260
}

demo() {
    python "$(dirname "$0")/make_demo_patch.py" facebook/detr-resnet-50
    python "$(dirname "$0")/make_demo_patch.py" "$yolo"
}

[ $# -gt 0 ] || set -- patches graph segmenter starters demo
for step; do
    case $step in
        patches | graph | segmenter | starters | demo) $step ;;
        *) echo "there is no step $step: choose from patches, graph, segmenter, starters and demo" >&2 && exit 2 ;;
    esac
done
