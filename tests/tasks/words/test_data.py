from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import io

from lightning_dfdl.errors import DataError
from lightning_dfdl.tasks.words.data import OWN_WORDS, Sizes, load, read_words, spell
from lightning_dfdl.tasks.words.stand_in import render_stand_in

SIZES = Sizes(3, 2, 1)


def write_letters(path="taskar_ocr_letters.npz"):
    """The first two pixels of an image show its letter and its fold; row 1 onwards draws the letter."""
    labels, fold = np.tile(np.arange(26), 10), np.arange(10).repeat(26)
    images = np.zeros((260, 16, 8), dtype=np.uint8)
    images[:, 0, 0], images[:, 0, 1] = labels, fold
    images[:, 1:] = 255 * np.random.default_rng(0).integers(2, size=(26, 15, 8))[labels]
    np.savez(path, images=images, labels=labels, fold=fold)


def write_mat(first=0, shuffle=False, **change):
    """Pixel (0, 1) of an image shows its letter."""
    arrays = {}
    for name, repeats in (("train", 10), ("test", 2)):
        letters = spell(OWN_WORDS * repeats).flatten().numpy()
        letters = np.random.default_rng(0).permutation(letters) if shuffle else letters
        features = np.zeros((784, len(letters)), dtype=np.uint8)
        features[1], features[2] = letters, 255
        arrays |= {f"{name}_feat": features, f"{name}_label": letters[None] + first}
    io.savemat("word50.mat", {key: value for key, value in (arrays | change).items() if value is not None})


def test_composed_words_are_spelt_right_and_share_no_fold():
    write_letters()
    words = load(Path(), SIZES, seed=0)
    for split, count, folds in zip(
        (words.train, words.val, words.test), SIZES, ({*range(6)}, {6, 7}, {8, 9}), strict=True
    ):
        pixels = (split.images * 255).round().long()
        assert torch.equal(pixels[:, :, 0, 0], words.spelling[split.labels])
        assert set(pixels[:, :, 0, 1].flatten().tolist()) == folds
        assert torch.bincount(split.labels).tolist() == [count] * 50
    assert words.name == "handwritten words"


@pytest.mark.realdata
def test_the_real_letters_make_the_papers_sizes(real_data):
    words = load(real_data / "letters", Sizes(), seed=0)
    assert [split.images.shape for split in (words.train, words.test)] == [(10_000, 5, 16, 8), (500, 5, 16, 8)]
    assert (words.words[0], words.train.images.max()) == ("snack", 1)


@pytest.mark.parametrize("first", [0, 1])
def test_word50_mat_is_read_as_runs_of_five_letters(first):
    write_mat(first)
    words = load(Path("word50.mat"), SIZES, seed=0)
    assert (words.name, words.words) == ("Word50", OWN_WORDS)
    assert [len(split.labels) for split in (words.train, words.val, words.test)] == [150, 50, 50]
    for images, labels in (words.train, words.val, words.test):
        assert torch.equal((images[:, :, 0, 1] * 255).round().long(), words.spelling[labels])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: None, "Found neither"),
        (lambda: write_mat(shuffle=True), "do not spell the same 50 words"),
        (lambda: write_mat(test_feat=None), "lacks test_feat"),
        (lambda: write_mat(test_feat=np.zeros((500, 784))), "784 rows"),
        (lambda: Path("word50.mat").write_text("<html>"), "as a MATLAB file"),
        (lambda: Path("taskar_ocr_letters.npz").write_text("<html>"), "needs the arrays"),
    ],
)
def test_unfit_files_are_named(write, message):
    write()
    with pytest.raises(DataError, match=message):
        load(Path(), SIZES, seed=0)


def test_a_word_list_reads_as_typed():
    path = Path("words.txt")
    path.write_bytes("Apple \r\n\r\nzebra".encode("utf-16"))
    assert read_words(path) == ("apple", "zebra")
    path.write_text("apple\nfig\n")
    with pytest.raises(DataError, match="line 2"):
        read_words(path)


def test_the_stand_in_is_seeded_varied_and_not_called_word50():
    state, (words, again, other) = torch.get_rng_state(), (render_stand_in(SIZES, seed) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(words.test.images, again.test.images)
    letters = torch.cat([words.train.images, words.test.images, other.test.images]).flatten(0, 1)
    assert len(letters.unique(dim=0)) == len(letters)
    assert (letters.shape[1:], letters.min() >= 0, letters.max() <= 1) == ((28, 28), True, True)
    assert "word50" not in words.name.lower()
