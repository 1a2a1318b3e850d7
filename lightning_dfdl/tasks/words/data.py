"""Word images, split for training, validation and testing, and the readers of their two public sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from scipy import io
from torch import Tensor

from lightning_dfdl._files import read_text
from lightning_dfdl.errors import DataError

LENGTH = 5
LETTERS_FILE, WORDS_FILE, MAT_FILE = "taskar_ocr_letters.npz", "word50_words.txt", "word50.mat"
OWN_WORDS = tuple(
    """
    apple beach brain bread brick chair chalk charm clock cloud crane crown dance dream eagle flame flask fruit ghost
    glass grain grape heart horse house juice knife lemon light match mouse music night ocean piano plane plant quilt
    river shade share sheep snake stone storm table tiger train water zebra
    """.split()  # noqa: SIM905
)


class Split(NamedTuple):
    """``images`` is (examples, 5, height, width), and ``labels`` holds each example's word index."""

    images: Tensor
    labels: Tensor


class Sizes(NamedTuple):
    """Examples of each word. For 50 words, the defaults make the paper's 10,000, 2,000 and 500."""

    train: int = 200
    val: int = 40
    test: int = 10


@dataclass(frozen=True)
class WordData:
    """``name`` says what the images are, and is ``Word50`` only for the real data set."""

    name: str
    words: tuple[str, ...]
    train: Split
    val: Split
    test: Split

    @property
    def spelling(self) -> Tensor:
        """Each word's letters as indices, (words, 5)."""
        return spell(self.words)

    @property
    def truth(self) -> Tensor:
        """For each word, the true values of the main predictor's predicates and then of the letters'."""
        return torch.cat([torch.eye(len(self.words)), torch.eye(26)[self.spelling].flatten(1)], dim=1)


def spell(words: Sequence[str]) -> Tensor:
    """Return each word's letters as indices from 0 to 25."""
    return torch.tensor([[ascii_lowercase.index(letter) for letter in word] for word in words])


def load(path: Path, sizes: Sizes, seed: int) -> WordData:
    """Read ``word50.mat`` or the handwritten letters, given the file or a folder that holds it."""
    folders = (path, path / "word50", path / "letters")
    candidates = [path, *(folder / name for name in (MAT_FILE, LETTERS_FILE) for folder in folders)]
    found = next((candidate for candidate in candidates if candidate.is_file()), None)
    if found is None or found.suffix.lower() not in (".mat", ".npz"):
        raise DataError(f"Found neither {MAT_FILE} nor {LETTERS_FILE} at {path}. Leave --data out for a stand-in.")
    return (read_word50 if found.suffix.lower() == ".mat" else compose_handwritten)(found, sizes, seed)


def compose_handwritten(path: Path, sizes: Sizes, seed: int) -> WordData:
    """Spell words from handwritten letters: folds 0-5 train, 6-7 validate and 8-9 test, so no image is shared."""
    try:
        with np.load(path) as arrays:
            images, labels, folds = (arrays[key] for key in ("images", "labels", "fold"))
    except (OSError, ValueError, KeyError, BadZipFile, EOFError) as error:
        raise DataError(f"Cannot read {path} ({error}). It needs the arrays images, labels and fold.") from error
    if images.ndim != 3 or labels.shape != (len(images),) or folds.shape != labels.shape:
        raise DataError(f"{path} needs images (letters, height, width), with one label and one fold for each.")
    words = read_words(path.with_name(WORDS_FILE)) if path.with_name(WORDS_FILE).is_file() else OWN_WORDS
    rng, pixels, splits = np.random.default_rng(seed), _unit_range(images), []
    for count, (low, high) in zip(sizes, ((0, 5), (6, 7), (8, 9)), strict=True):
        word = np.tile(np.arange(len(words)), count)
        letters = spell(words).numpy()[word]
        chosen = np.empty_like(letters)
        for letter in np.unique(letters):
            pool = np.flatnonzero((labels == letter) & (folds >= low) & (folds <= high))
            if len(pool) == 0:
                raise DataError(f"{path} has no {ascii_lowercase[letter]!r} in folds {low} to {high}. Add some.")
            # Every image is used once before any is used again.
            chosen[letters == letter] = rng.permutation(np.resize(rng.permutation(pool), (letters == letter).sum()))
        splits.append(Split(pixels[chosen], torch.from_numpy(word)))
    return WordData("handwritten words", words, *splits)


def read_words(path: Path) -> tuple[str, ...]:
    """Read five-letter words in label order, one a line."""
    words: list[str] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        word = line.strip().lower()
        if word and (len(word) != LENGTH or set(word) - set(ascii_lowercase) or word in words):
            raise DataError(f"{path}, line {number}: {line!r} is repeated, or is not five letters from a to z.")
        words += [word] if word else []
    if len(words) < 2:
        raise DataError(f"{path} has fewer than two words. Write one a line.")
    return tuple(words)


def read_word50(path: Path, sizes: Sizes, seed: int) -> WordData:
    """Read Word50, in which five consecutive letters make a word. Validation words are held out of the training set."""
    try:
        arrays = io.loadmat(path)
    except Exception as error:  # scipy raises many kinds for a damaged file
        raise DataError(f"Cannot read {path} as a MATLAB file of version 7 or lower ({error}).") from error
    (train, train_letters), (test, test_letters) = (_mat_split(arrays, name, path) for name in ("train", "test"))
    first = int(train_letters.min() > 0 and max(train_letters.max(), test_letters.max()) == 26)  # MATLAB counts from 1
    spellings, train_words = np.unique(train_letters - first, axis=0, return_inverse=True)
    index = {tuple(spelling): number for number, spelling in enumerate(spellings)}
    test_words = np.array([index.get(tuple(spelling), -1) for spelling in test_letters - first])
    if len(spellings) > 50 or (test_words < 0).any() or spellings.min() < 0 or spellings.max() > 25:
        raise DataError(
            f"In {path}, runs of five labels do not spell the same 50 words in train and test "
            f"({len(spellings)} in train). Use the file as it was published."
        )
    rng, pixels = np.random.default_rng(seed), _unit_range(np.concatenate([train, test]))
    words = np.concatenate([train_words.ravel(), test_words])
    picks: list[list[Any]] = [[], [], []]
    for word in range(len(spellings)):
        rows = rng.permutation(np.flatnonzero(words[: len(train)] == word))
        held_out = min(sizes.val, max(len(rows) // 10, 1))
        picks[0].append(rows[held_out:][: sizes.train])
        picks[1].append(rows[:held_out])
        picks[2].append(len(train) + rng.permutation(np.flatnonzero(test_words == word))[: sizes.test])
    splits = [Split(pixels[rows], torch.from_numpy(words[rows])) for rows in map(np.concatenate, picks)]
    return WordData("Word50", tuple("".join(ascii_lowercase[i] for i in row) for row in spellings), *splits)


def _mat_split(arrays: dict[str, Any], name: str, path: Path) -> tuple[Any, Any]:
    if f"{name}_feat" not in arrays or f"{name}_label" not in arrays:
        raise DataError(f"{path} lacks {name}_feat or {name}_label. Use word50.mat as it was published.")
    features, letters = arrays[f"{name}_feat"], arrays[f"{name}_label"].astype(np.int64)
    if features.shape != (28 * 28, letters.size) or letters.size % LENGTH or letters.size == 0:
        raise DataError(f"{name}_feat in {path} has shape {features.shape}. It needs 784 rows and a column a label.")
    return features.T.reshape(-1, LENGTH, 28, 28), letters.ravel(order="F").reshape(-1, LENGTH)


def _unit_range(images: Any) -> Tensor:
    """Return pixels in [0, 1], the scale on which sigma is given."""
    pixels = torch.from_numpy(np.ascontiguousarray(images, dtype=np.float32))
    return pixels / 255 if pixels.max() > 2 else pixels
