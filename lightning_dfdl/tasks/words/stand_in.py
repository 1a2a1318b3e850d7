"""A rendered stand-in for Word50, for a machine with no data. Its words and images are this package's own."""

from pathlib import Path
from string import ascii_lowercase

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_dfdl.errors import require
from lightning_dfdl.tasks.words.data import LENGTH, OWN_WORDS, Sizes, Split, WordData, spell

SIDE = 28
# Matplotlib installs these on every machine, so the images are the same everywhere.
_FONTS = (
    "DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif", "DejaVuSerif-Bold",
    "DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmss10", "cmtt10",
)  # fmt: skip
_PER_TRANSFORM = 16  # letters, from different words, that one call to torchvision distorts alike
# Set so that an MLP reads the letters about as well as it reads Word50's.
_DEGREES, _SHIFT, _SCALE, _INK, _CLUTTER = 35.0, 0.16, (0.7, 1.15), 0.8, 0.65


def _glyphs() -> Tensor:
    """Return (fonts, 26, 28, 28)."""
    folder, glyphs = Path(matplotlib.get_data_path(), "fonts", "ttf"), []
    for name in _FONTS:
        font = ImageFont.truetype(str(folder / f"{name}.ttf"), 22)
        for letter in ascii_lowercase:
            image = Image.new("L", (SIDE, SIDE))
            left, top, right, bottom = font.getbbox(letter)
            ImageDraw.Draw(image).text(((SIDE - left - right) / 2, (SIDE - top - bottom) / 2), letter, 255, font)
            glyphs.append(np.asarray(image))
    return torch.from_numpy(np.stack(glyphs)).view(len(_FONTS), 26, SIDE, SIDE) / 255


def _render(letters: Tensor, glyphs: Tensor) -> Tensor:
    """Scale, rotate and shift each letter, and lay it over a blurred patch and a stray piece of another letter."""
    transforms = require("torchvision.transforms.v2", "vision")
    distort = transforms.RandomAffine(
        _DEGREES, (_SHIFT, _SHIFT), _SCALE, interpolation=transforms.InterpolationMode.BILINEAR
    )
    scatter = transforms.RandomAffine(180, (0.6, 0.6))
    images = torch.empty(len(letters), SIDE, SIDE)
    for rows in torch.randperm(len(letters)).split(_PER_TRANSFORM):
        fonts = torch.randint(len(glyphs), rows.shape)
        ink = distort(glyphs[fonts, letters[rows]])
        stray = scatter(glyphs[fonts.flip(0), torch.randint(26, rows.shape)])
        patch = transforms.functional.resize(torch.rand(len(rows), 6, 6), [SIDE, SIDE])
        images[rows] = (_INK * ink + _CLUTTER * (0.5 * stray + 0.5 * patch)).clamp(0, 1)
    return images


def render_stand_in(sizes: Sizes, seed: int) -> WordData:
    """Render 50 words at 28 x 28 pixels a letter."""
    glyphs, splits = _glyphs(), []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for count in sizes:
            words = torch.arange(len(OWN_WORDS)).repeat(count)
            images = _render(spell(OWN_WORDS)[words].flatten(), glyphs)
            splits.append(Split(images.view(-1, LENGTH, SIDE, SIDE), words))
    return WordData("rendered stand-in words", OWN_WORDS, *splits)
