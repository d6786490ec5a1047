#!/bin/sh
# Remake what ships in src/patchcanary/assets: sh scripts/make_assets.sh DATA MODELS [STEP...]
#
# DATA holds coco/images/train, voc, people, cctv/dev, footage/dev, and fashion/images/dev with its clothes masks in
# fashion/masks/dev. MODELS holds yolov8n.pt and yolo11n.pt. The steps are those below, and each uses only what the ones
# before it made, but for the first starters' provisional thresholds. No network or patch is trained on the footage.
# Minutes are of one core, and training that is limited by time does not repeat bit for bit.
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
    find "$assets/patches" -name 'yolo*.png' ! -name '*-aware*' -delete
    on_photos python "$(dirname "$0")/make_patches.py" "$models" "$work/generator.safetensors" \
        --standing "$data/fashion/images/dev" --clothes "$data/fashion/masks/dev"
}

graph() {
    python -c 'from patchcanary.fitting.segmenter.training import export_graph; export_graph()'
}

segmenter() {
    with_fashion patchcanary train-segmenter --detector "$yolo" --clothes "$data/fashion/masks/dev" --minutes 130 \
        --out "$assets/segmenter.safetensors"
}

# Fits the starter $1 from nothing, with the shipped segmenter and the options that follow.
starter() {
    file=$assets/starters/$1.guard
    shift
    rm -f "$file"
    with_fashion patchcanary fit "$@" --out "$file" --seed 0 --keep-segmenter --clothes "$data/fashion/masks/dev" --trials 1
}

starters() {
    starter yolov8n --detector "$yolo" --max-photos 2000 --minutes 100
    starter yolo11n --detector "$models/yolo11n.pt" --max-photos 2000 --minutes 100
    starter detr-resnet-50 --half --max-photos 260 --minutes 50
}

# `fit` starts its own attacks on a guard from these two, and so the starter learns from them in a second round.
aware() {
    rm -f "$assets"/patches/*-aware*.png
    patchcanary attack train "$data/fashion/images/dev" --clothes "$data/fashion/masks/dev" --method garment --minutes 10 \
        --detector "$yolo" --against starter --heights 70 300 --picture "$assets/patches/yolov8n-garment.png" \
        --out "$assets/patches/yolov8n-aware-garment.png"
    with_fashion patchcanary attack train --minutes 10 \
        --detector "$yolo" --against starter --heights 70 300 --picture "$assets/patches/yolov8n-print.png" \
        --out "$assets/patches/yolov8n-aware.png"
    file=$assets/starters/yolov8n.guard
    with_fashion patchcanary fit --detector "$yolo" --start "$file" --out "$file" --seed 1 --keep-segmenter \
        --clothes "$data/fashion/masks/dev" --max-photos 2000 --minutes 30 --trials 1
}

scoring() {
    for part in frames "thresholds yolov8n" "thresholds yolo11n" "thresholds detr-resnet-50" tracks; do
        # shellcheck disable=SC2086
        python "$(dirname "$0")/make_scoring.py" "$data" "$models" "$work/scoring" $part
    done
}

nutnet() {
    on_photos python "$(dirname "$0")/make_nutnet.py" "$assets/nutnet.safetensors"
}

demo() {
    python "$(dirname "$0")/make_demo.py" "$models"
}

[ $# -gt 0 ] || set -- patches graph segmenter starters aware scoring nutnet demo
for step; do
    case $step in
        patches | graph | segmenter | starters | aware | scoring | nutnet | demo) $step ;;
        *) echo "there is no step $step: choose from those in $0" >&2 && exit 2 ;;
    esac
done
