"""Fillers by name."""

from patchcanary.core.errors import PatchcanaryError
from patchcanary.repair.fillers import Blanking, Filler, Inpainting


def make_filler(filler: str | Filler, device: str = "cpu") -> Filler:
    """`blank`, `inpaint`, `diffusion` or `diffusion:MODEL`."""
    if isinstance(filler, Filler):
        return filler
    kind, _, model = filler.partition(":")
    if kind == "diffusion":
        from patchcanary.repair.diffusion import DEFAULT_MODEL, Diffusion

        return Diffusion(model or DEFAULT_MODEL, device=device)
    for simple in (Inpainting, Blanking):
        if filler == simple.name:
            return simple()
    raise PatchcanaryError(f"there is no filler {filler!r}: choose inpaint, blank, diffusion or diffusion:MODEL")
