"""Filling with a latent diffusion model, through diffusers."""

import numpy as np
import torch
from PIL import Image

from patchcanary.core.errors import PatchcanaryError, first_line, import_extra
from patchcanary.ops.pixels import Pixels
from patchcanary.repair.completion import Mask
from patchcanary.repair.fillers import Filler
from patchcanary.repair.regions import scale_mask

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-inpainting"


class Diffusion(Filler):
    """`model` is the hub name or the folder of an inpainting pipeline."""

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
        side = self.pipeline.unet.config.sample_size * self.pipeline.vae_scale_factor
        # Greyed first, so that no trace of the patch reaches the model through resampling.
        source = Image.fromarray(np.where(mask[..., None], np.uint8(114), pixels)).resize((side, side))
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
