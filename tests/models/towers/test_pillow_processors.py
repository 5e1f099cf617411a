"""The processors that stand in for those of transformers."""

import pkgutil
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from baton.models.loading.tokenizer import load_tokenizer
from baton.models.registry import load_spec
from baton.models.towers.pillow_processors import Llama4Tiler
from baton.models.towers.tower import as_patches
from baton.services.gateway.prompt.media.loader import _load_processor
from tests.models.support import edit_json
from tests.models.towers.cases import CASES
from tests.models.towers.support import AS_IT_IS, picture


@pytest.mark.parametrize(
    ("size", "grid", "covered"),
    [
        ((1, 1), (1, 1), (336, 336)),
        ((100, 50), (1, 1), (336, 168)),
        ((640, 480), (2, 2), (640, 480)),
        ((4032, 3024), (3, 4), (1344, 1008)),
        ((100, 9000), (16, 1), (59, 5376)),
    ],
)
def test_llama_4_s_canvas(size, grid, covered):
    made = Llama4Tiler()(Image.new("RGB", size, "white"), return_tensors="np")
    (down, across), pixels = grid, made["pixel_values"]
    assert made["aspect_ratios"].tolist() == [[down, across]]
    assert len(pixels) == down * across + (grid != (1, 1))
    canvas = np.block([[pixels[y * across + x, 0] for x in range(across)] for y in range(down)])
    expected = -np.ones_like(canvas)
    expected[: covered[1], : covered[0]] = 1
    np.testing.assert_allclose(canvas, expected, atol=1e-6)


@pytest.mark.parametrize("size", [(640, 480), (1366, 768), (3000, 90), (333, 1501), (1170, 2532)])
def test_qwen_s_strips_are_within_two_levels_of_torch_s_resize(vision_model, size):
    folder, limits = vision_model("qwen2_5_vl"), {"min_pixels": 200_000, "max_pixels": 700_000}
    spec, image = load_spec(folder).tower, picture(0, *size)
    ours = pkgutil.resolve_name(spec.processor)(spec, folder, load_tokenizer(folder), limits)
    arrays = ours.image(image).inputs.arrays
    whole, grid = (
        torch.tensor(np.frombuffer(each.data, each.dtype)).view(each.shape)
        for each in (arrays["pixel_values"], arrays["image_grid_thw"])
    )
    assert grid.tolist() == ours.image_processor(image)["image_grid_thw"].tolist()
    planes = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None]
    resized = F.interpolate(planes, whole.shape[:2], mode="bicubic", antialias=True)[0]
    expected = ours.image_processor(
        resized.numpy(), do_resize=False, do_rescale=False, do_normalize=False
    )["pixel_values"]
    assert abs(as_patches(whole, spec.config.vision_config).numpy() - expected).max() <= 2


def test_qwen_s_options_are_followed_or_refused_at_the_start(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "m")
    edit_json(folder / "preprocessor_config.json", min_pixels=256, max_pixels=10**6)
    tokenizer, size = load_tokenizer(folder), {"shortest_edge": 256, "longest_edge": 6400}
    assert (
        _load_processor(folder, tokenizer, {"size": size}).image(picture(0, 560, 560)).num_rows
        == 100
    )
    with pytest.raises(ZeroDivisionError):  # which the gateway reports with the flag's name
        _load_processor(folder, tokenizer, {"max_pixels": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "family", "more"),
    [
        ("llama4", "Llama4", {}),
        ("llama4", "Llama4", {"resize_to_max_canvas": True, "max_patches": 7}),
        ("mistral3", "Pixtral", {}),
        ("gemma4_unified", "Gemma4Unified", {}),
    ],
)
def test_against_torchvision(vision_model, case, family, more, tmp_path, monkeypatch):
    """Its resizing may differ from Pillow's by two of the 256 levels."""
    pytest.importorskip("torchvision")
    folder, kind = shutil.copytree(vision_model(case), tmp_path / "m"), f"{family}Processor"
    images = getattr(transformers, f"{family}ImageProcessor")(
        **CASES[case].image_processor[1] | more
    )
    images.save_pretrained(folder)
    spec, tokenizer = load_spec(folder).tower, load_tokenizer(folder)
    ours = pkgutil.resolve_name(spec.processor)(spec, folder, tokenizer, {})
    monkeypatch.setattr(
        kind := getattr(transformers, kind), "check_argument_for_proper_class", print
    )
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": images,
        "tokenizer": tokenizer,
    }
    theirs = kind(**parts, **CASES[case].processor[1])

    for seed, size in enumerate(np.random.default_rng(0).integers(3, 150, (60, 2)).tolist()):
        image = picture(seed, 9, 9).resize(size)
        expected = theirs(images=[image], text=[ours.placeholder], **AS_IT_IS)
        made = ours.image(image)
        assert (
            tokenizer.encode(made.text, add_special_tokens=False)
            == expected["input_ids"][0].tolist()
        )
        for name, array in made.inputs.arrays.items():
            found = np.frombuffer(array.data, array.dtype).reshape(array.shape)
            wanted = expected[name].float().numpy()
            if name == "pixel_values":
                shape = (-1,) if spec.pixel_layout == "interleaved" else (3, 1, 1)
                scale, shift = (
                    np.reshape(each, shape)
                    for each in (made.inputs.pixel_scale, made.inputs.pixel_shift)
                )
                levels = (wanted.reshape(-1, 3) if len(shape) == 1 else wanted) - shift
                wanted = (levels / scale).reshape(wanted.shape)
            np.testing.assert_allclose(found, wanted, atol=2.6 * (name == "pixel_values"))
