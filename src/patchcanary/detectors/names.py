"""Class names, for a model file that has none."""

from pathlib import Path

from patchcanary.core.errors import PatchcanaryError
from patchcanary.core.files import read_text

_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
    "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,"
    "laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,"
    "scissors,teddy bear,hair drier,toothbrush"
)
COCO = tuple(_COCO.split(","))


def read_names(given: str) -> list[str]:
    """From a text file with one name on each line, or from names with commas between them."""
    if "," in given and not Path(given[:255]).exists():
        return _checked([name.strip() for name in given.strip(", ").split(",")], "the list of names")
    text = read_text(Path(given))
    return _checked([line.strip() for line in text.strip().splitlines()], given)


def _checked(names: list[str], where: str) -> list[str]:
    for number, name in enumerate(names or [""], 1):
        # Skipping a blank could move every later class by one.
        if not name or not name.replace("\xa0", " ").isprintable():
            raise PatchcanaryError(f"name {number} in {where} is blank or is not text: give one name for each class")
    return names
