import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from patchcanary import Guard, PatchcanaryError
from patchcanary.repair.fillers import make_filler


@pytest.fixture(scope="module")
def tiny_pipeline(tmp_path_factory):
    """A real diffusers inpainting pipeline with random weights, saved as a user's folder would be."""
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionInpaintPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "vocab.json").write_text(json.dumps({"<|startoftext|>": 0, "<|endoftext|>": 1, "a": 2, "a</w>": 3}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    torch.manual_seed(0)
    small = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    text = CLIPTextConfig(
        vocab_size=4,
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=1,
        bos_token_id=0,
        eos_token_id=1,
    )
    StableDiffusionInpaintPipeline(
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small
        ),
        text_encoder=CLIPTextModel(text),
        tokenizer=CLIPTokenizer.from_pretrained(folder, model_max_length=8),
        unet=UNet2DConditionModel(
            sample_size=16,
            in_channels=9,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **small,
        ),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "model")
    return f"diffusion:{folder / 'model'}"


@pytest.fixture
def holes(portrait):
    mask = np.zeros(portrait.shape[:2], bool)
    mask[300:421, 100:233] = mask[:30, -45:] = True
    return mask


@pytest.mark.parametrize("name", ["blank", "inpaint", "diffusion"])
def test_only_the_mask_changes_and_nothing_of_it_survives(request, name, portrait, holes):
    filler = make_filler(request.getfixturevalue("tiny_pipeline") if name == "diffusion" else name)
    red, green = (np.where(holes[..., None], np.uint8(colour), portrait) for colour in ([255, 0, 0], [0, 255, 0]))
    filled = filler(red, holes)
    assert np.array_equal(filled[~holes], portrait[~holes])
    assert np.array_equal(filled, filler(green, holes))
    assert (red[holes] == [255, 0, 0]).all()
    assert np.array_equal(filler(portrait, np.zeros_like(holes)), portrait)


def test_blanking_is_black_and_inpainting_continues_an_edge():
    image = np.zeros((120, 120, 3), np.uint8)
    image[:, 60:] = 250
    mask = np.zeros((120, 120), bool)
    mask[50:70, 30:90] = True
    assert not make_filler("blank")(image, mask)[mask].any()
    filled = make_filler("inpaint")(image, mask)
    assert filled[60, 45, 0] < 30 < 210 < filled[60, 75, 0]


def test_the_prompt_names_no_class(tiny_pipeline, portrait, holes, monkeypatch):
    filler, prompts = make_filler(tiny_pipeline), []
    encode = filler.pipeline.encode_prompt
    monkeypatch.setattr(
        filler.pipeline,
        "encode_prompt",
        lambda prompt, *rest, **more: prompts.append(prompt) or encode(prompt, *rest, **more),
    )
    filler(portrait, holes)
    assert prompts == [""]


def test_a_black_image_from_the_safety_checker_is_an_error(tiny_pipeline, portrait, holes, monkeypatch):
    filler = make_filler(tiny_pipeline)
    monkeypatch.setattr(filler.pipeline, "run_safety_checker", lambda image, *_: (torch.zeros_like(image), [True]))
    with pytest.raises(PatchcanaryError, match="safety checker"):
        filler(portrait, holes)


def test_the_guard_uses_the_filler_and_is_unchecked_when_it_fails(tiny_pipeline, tiny, tiny_hidden, monkeypatch):
    guard, attacked = Guard.load(tiny, filler=tiny_pipeline, seed=0), tiny_hidden[0][1]
    assert guard(attacked).repaired.shape == attacked.shape
    pipeline = guard.examiner.filler.pipeline
    # A first round that is sure would not need the filler.
    guard.rule = replace(guard.rule, threshold=99)
    monkeypatch.setattr(pipeline, "run_safety_checker", lambda image, *_: (torch.zeros_like(image), [True]))
    assert guard(attacked).status == "unchecked"


def test_unknown_fillers_and_models_are_errors(tmp_path):
    with pytest.raises(PatchcanaryError, match="choose inpaint"):
        make_filler("paint")
    with pytest.raises(PatchcanaryError, match="cannot load the inpainting model"):
        make_filler(f"diffusion:{tmp_path}")
