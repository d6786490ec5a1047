"""Taking patches out of a picture, and the fillers that paint over their place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from patchcanary.core.errors import PatchcanaryError, first_line, import_extra
from patchcanary.ops.pixels import GREY, Pixels, fitted_shape, shape_of
from patchcanary.repair.regions import Mask, Region, scale_mask

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-inpainting"


class Filler(ABC):
    """Call it with an image and a mask. A subclass paints; this class sees to it that nothing else changes."""

    name: str
    context = 0.25
    """How much of the surroundings `paint` sees on each side, as a share of the hole's longer side."""

    @abstractmethod
    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        """A picture of any size that spans `pixels`, of which only the masked part is used."""

    def __call__(self, pixels: Pixels, mask: Mask) -> Pixels:
        result = pixels.copy()
        if not mask.any():
            return result
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        margin = round(self.context * max(width, height)) + 2
        crop = np.s_[max(top - margin, 0) : top + height + margin, max(left - margin, 0) : left + width + margin]
        painted = cv2.resize(self.paint(pixels[crop], mask[crop]), mask[crop].shape[::-1])
        np.copyto(result[crop], painted, where=mask[crop][..., None])
        return result


class Blanking(Filler):
    """SAC's own: black."""

    name = "blank"

    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        return np.zeros_like(pixels)


class Inpainting(Filler):
    """Continues the isophotes into the hole (Bertalmio et al. 2001)."""

    name = "inpaint"
    # The result is smooth, so a small copy gives it as well, at a cost that does not grow with the patch.
    _working_side = 48

    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        shape = fitted_shape(mask.shape[0], mask.shape[1], min(self._working_side, max(mask.shape)))
        hole = scale_mask(mask, shape)
        if hole.all():
            return np.full_like(pixels, GREY)
        small = cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
        small[hole] = GREY
        return cv2.inpaint(small, hole.astype(np.uint8), 3, cv2.INPAINT_NS)


class Diffusion(Filler):
    """A latent diffusion model, through diffusers. `model` is the hub name or folder of an inpainting pipeline."""

    name = "diffusion"
    context = 1.0

    def __init__(self, model: str = DEFAULT_MODEL, *, device: str = "cpu", steps: int = 20) -> None:
        diffusers = import_extra("diffusers", "diffusion")
        try:
            self.pipeline = diffusers.AutoPipelineForInpainting.from_pretrained(model).to(device)
        except (OSError, ValueError) as error:
            raise PatchcanaryError(
                f"cannot load the inpainting model {model!r}: give a hub name or a folder, "
                f"as in --filler diffusion:FOLDER ({first_line(error)})"
            ) from error
        self.pipeline.set_progress_bar_config(disable=True)
        self.steps = steps

    def paint(self, pixels: Pixels, mask: Mask) -> Pixels:
        import torch

        side = self.pipeline.unet.config.sample_size * self.pipeline.vae_scale_factor
        # Greyed first, so that no trace of the patch reaches the model through resampling.
        source = Image.fromarray(np.where(mask[..., None], np.uint8(GREY), pixels)).resize((side, side))
        output = self.pipeline(
            # Empty: a prompt that named the protected class would invite the model to invent one.
            prompt="",
            guidance_scale=1.0,
            image=source,
            mask_image=Image.fromarray(scale_mask(mask, (side, side)).astype(np.uint8) * 255),
            height=side,
            width=side,
            strength=1.0,
            num_inference_steps=self.steps,
            generator=torch.Generator().manual_seed(0),
        )
        painted = np.asarray(output.images[0].convert("RGB"))
        if any(getattr(output, "nsfw_content_detected", None) or ()) or not painted.any():
            raise PatchcanaryError("the inpainting model returned a black image (safety checker): use --filler inpaint")
        return painted


def make_filler(filler: str | Filler, device: str = "cpu") -> Filler:
    """The filler of this name: `blank`, `inpaint`, `diffusion` or `diffusion:MODEL`."""
    if isinstance(filler, Filler):
        return filler
    kind, _, model = filler.partition(":")
    if kind == "diffusion":
        return Diffusion(model or DEFAULT_MODEL, device=device)
    for simple in (Inpainting, Blanking):
        if filler == simple.name:
            return simple()
    raise PatchcanaryError(f"there is no filler {filler!r}: choose inpaint, blank, diffusion or diffusion:MODEL")


@dataclass(frozen=True)
class Removal:
    """A frame's patches, in the source image's pixels. Call it with that image to take them out."""

    regions: Sequence[Region]
    filler: Filler

    def masks(self, shape: tuple[int, int]) -> list[Mask]:
        """One (H, W) mask for each patch."""
        return [region.mask(shape) for region in self.regions]

    def __call__(self, pixels: Pixels) -> Pixels:
        for mask in self.masks(shape_of(pixels)):
            pixels = self.filler(pixels, mask)
        return pixels
