from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Tokens, View, view

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 10, 3), dtype=np.uint8)
PIXELS[0, 0], PIXELS[0, 1] = 0, 255
CHW = torch.from_numpy(PIXELS).permute(2, 0, 1)
Pair = namedtuple("Pair", "features target")


@dataclass
class Review:
    text: list
    label: torch.Tensor


@pytest.mark.parametrize(
    "tensor",
    [CHW, CHW / 255, (CHW / 255 - 0.4) / 0.2, PIXELS, (CHW / 255).double().requires_grad_()],
    ids=["bytes", "unit", "standardised", "channels last", "with a gradient"],
)
def test_an_image_keeps_its_pixels_in_any_layout_and_scale(tensor):
    (picture,) = view((tensor[None], torch.tensor([3]))).images
    np.testing.assert_array_equal(picture, PIXELS)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 8, 8), (1, 8, 8, 1), (1, 64)])
def test_a_grey_image_stays_grey(shape):
    (picture,) = view(torch.linspace(0, 1, 64).view(shape)).images
    np.testing.assert_allclose(picture, np.linspace(0, 255, 64).reshape(8, 8), atol=0.51)


@pytest.mark.parametrize("value", [0.2, -3.0, float("nan"), float("inf")])
def test_a_flat_or_broken_image_still_shows(value):
    assert view(torch.full((1, 8, 8), value, dtype=torch.bfloat16)).images[0].size == (8, 8)


def test_a_large_image_is_shrunk_and_the_original_left_alone():
    photo = Image.new("RGB", (1000, 500))
    assert view((), lambda _: photo).images[0].size == (192, 96)
    assert photo.size == (1000, 500)


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ((torch.tensor([[0.5]]), torch.tensor([[2.5]])), View(values={"x": "0.5"}, label="2.5")),
        ((["good"], ["positive"]), View(texts=("good",), label="positive")),
        ((["a"], ["b"], torch.tensor([1]), torch.tensor([0.5])), View((), ("a", "b"), {"x": "0.5"}, "1")),
        (Review(["good"], torch.tensor([1])), View(texts=("good",), label="1")),
        (Pair(torch.tensor([[1.0, 2.0]]), [7]), View(values={"features[0]": "1", "features[1]": "2"}, label="7")),
        ({"row": {"age": torch.tensor([30])}, "y": [0], "task": "shared"}, View(values={"row.age": "30"}, label="0")),
        ({"ids": torch.tensor([[5, 6]]), "attention_mask": torch.ones(1, 2)}, View(values={"ids": "5 6"})),
    ],
)
def test_the_label_is_found_in_any_nesting(example, expected):
    assert view(example) == expected


def test_token_ids_are_no_picture():
    seen = view(torch.arange(64)[None])
    assert not seen.images
    assert seen.values["x"].endswith("23 … (64 values)")


def test_render_replaces_the_content_and_keeps_the_label():
    example = (CHW[None], torch.tensor([1]))
    seen = view(example, lambda batch: (batch[0], "a caption", {"size": torch.tensor(2)}), classes=["cat", "dog"])
    assert (len(seen.images), seen.texts, seen.values, seen.label) == (1, ("a caption",), {"size": "2"}, "dog")
    assert view(example, lambda _: {"label": "wolf", "size": 2}) == View(values={"size": "2"}, label="wolf")


@pytest.mark.parametrize("rendered", [None, object(), ("text", None)])
def test_what_cannot_be_shown_is_refused_by_name(rendered):
    with pytest.raises(PathKernelError, match=r"render returned (NoneType|object)"):
        view((), lambda _: rendered)


def test_tokens_need_one_score_each():
    with pytest.raises(PathKernelError, match="2 tokens have 1 scores"):
        Tokens(["a", "b"], [1.0])
