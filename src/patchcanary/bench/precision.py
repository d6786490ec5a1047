"""Average precision, by COCO's rules."""

from collections.abc import Sequence

from faster_coco_eval import COCO, COCOeval_faster

Truth = tuple[str, list[float], bool]
"""A label, a box, and whether it is a crowd."""
Found = tuple[str, float, list[float]]
"""A label, a score and a box."""


def average_precision(images: Sequence[tuple[Sequence[Truth], Sequence[Found]]]) -> tuple[float, float] | None:
    """AP50 and AP50:95, or None with nothing to find."""
    names = sorted({label for truth, _ in images for label, _, is_crowd in truth if not is_crowd})
    if not names:
        return None

    def entry(image: int, label: str, box: list[float]) -> dict[str, object]:
        width, height = box[2] - box[0], box[3] - box[1]
        return {
            "image_id": image,
            "category_id": names.index(label),
            "bbox": [*box[:2], width, height],
            "area": width * height,
        }

    wanted = [
        entry(image, label, box) | {"iscrowd": int(is_crowd)}
        for image, (truth, _) in enumerate(images)
        for label, box, is_crowd in truth
        if label in names
    ]
    got = [
        entry(image, label, box) | {"score": score}
        for image, (_, found) in enumerate(images)
        for label, score, box in found
        if label in names
    ]
    if not got:
        return 0.0, 0.0
    labels = COCO(
        {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
            "annotations": [it | {"id": number} for number, it in enumerate(wanted, 1)],
        }
    )
    evaluation = COCOeval_faster(labels, labels.loadRes(got), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return float(evaluation.stats[1]), float(evaluation.stats[0])
