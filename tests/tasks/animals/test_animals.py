import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_dfdl.card import ClauseSet
from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.tasks.animals import images, predictors
from lightning_dfdl.tasks.animals.groups import GROUPS
from lightning_dfdl.tasks.animals.knowledge import PARENTS, Knowledge
from lightning_dfdl.tasks.recipe import trainer_options
from tests.tasks.recipes import run_recipe

ANIMALS = sorted(animal for group in GROUPS.values() for animal in group)
MATRIX = np.random.default_rng(0).integers(2, size=(50, 85))


def write_folder(count=3):
    """The official layout. An image's brightness shows its animal, and some images are grey, as in AwA2."""
    folder = Path("Animals_with_Attributes2")
    for index, animal in enumerate(ANIMALS):
        (home := folder / "JPEGImages" / animal).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (40, 30), 5 * index).convert("RGB" if number else "L").save(home / f"{animal}_{number}.jpg")
        (home / "._hidden.jpg").write_text("not an image")
    for name, names in (("classes", ANIMALS), ("predicates", [f"trait{i}" for i in range(85)])):
        (folder / f"{name}.txt").write_text("".join(f"{number:6}\t{one}\n" for number, one in enumerate(names, 1)))
    np.savetxt(folder / "predicate-matrix-binary.txt", MATRIX, fmt="%d")
    return folder


@pytest.mark.realdata
def test_the_groups_are_the_papers_partition(real_data):
    published = json.loads((real_data / "awa2" / "hierarchy.json").read_text())
    assert sorted(map(sorted, GROUPS.values())) == sorted(map(sorted, published.values()))


def test_an_animal_keeps_its_own_attributes_and_its_parent_has_those_of_any_child():
    knowledge, cow, ox = Knowledge.read(write_folder(0)), ANIMALS.index("cow"), ANIMALS.index("ox")
    only_ox = f"trait{np.flatnonzero(MATRIX[ox] > MATRIX[cow])[0]}"
    truth = knowledge.truth(["main.cattle", only_ox, "leaf.ox"])
    assert truth[[cow, ox, 0]].int().tolist()[:2] == [[1, 0, 0], [1, 1, 1]]
    assert f"cattle => {only_ox}" in map(str, knowledge.clause_sets()["main+attrP"].statements)


def test_the_split_is_disjoint_and_labels_follow_the_images():
    folder = write_folder(10)
    train, val, test = images.split(folder, ANIMALS, torch.arange(50), size=32, seed=0)
    assert [len(train), len(val), len(test), len({*train.files, *val.files, *test.files})] == [400, 50, 50, 500]
    for x, animal in map(test.__getitem__, range(50)):
        assert (x.shape, round(float(x.mean()) * 255 / 5)) == ((3, 32, 32), animal)


def test_the_whole_recipe_runs_on_the_official_layout_and_a_second_run_trains_nothing(monkeypatch):
    write_folder()
    metrics, _ = run_recipe("awa2", "--quick", "--data", ".", "--n", "10")
    assert [row["model"] for row in metrics["results"]][::5] == ["main predictor", "main+attrPN+hierPN"]
    fitted = ClauseSet.from_file("out/clauses/main+attrPN+hierPN.txt")
    assert (len(fitted), fitted.classes) == (3836, PARENTS)
    assert len(set(fitted.weights)) > 1000
    (rows,) = Path("out").glob("*/rows.main+hierP.tsv")
    kept = rows.read_text()
    assert kept.count("\n") == 52
    monkeypatch.delattr("lightning.Trainer.fit")
    assert run_recipe("awa2", "--quick", "--data", ".", "--n", "10")[0] == metrics
    assert [path.read_text() for path in Path("out").glob("*/rows.main+hierP.tsv")] == [kept]


def test_separate_predictors_train_on_balanced_rows(monkeypatch):
    seen, step = [], predictors._Learner.training_step
    monkeypatch.setattr(predictors._Learner, "training_step", lambda s, b, i: seen.append(b[1]) or step(s, b, i))
    train = images.split(write_folder(), ANIMALS, torch.arange(50), size=32, seed=0)[0]
    zoo = predictors.Zoo(
        train, 0.25, "shufflenet_v2_x0_5", False, 1, 100, 0, Path("kept"), options=trainer_options("cpu", 1)
    )
    (predictor,) = zoo.separate(["rare"], (torch.arange(50) < 4)[:, None])
    assert sorted(torch.cat(seen).flatten().tolist()) == [False] * 4 + [True] * 4
    assert predictor.eval()(torch.rand(2, 3, 32, 32)).shape == (2, 1)


def test_without_data_it_says_where_to_get_them():
    with pytest.raises(DataError, match=r"cvml.ista.ac.at/AwA2"):
        run_recipe("awa2")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("classes.txt", "zebra", "okapi", "differs from AwA2's 50 animals in 'okapi'"),
        ("predicates.txt", "trait1\n", "trait0\n", "line 2: expected a new number and a new name"),
        ("predicate-matrix-binary.txt", "1 ", "37.5 ", "line 1: expected 85 values"),
    ],
)
def test_a_damaged_table_is_named(name, old, new, message):
    path = write_folder(0) / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        Knowledge.read(path.parent)


def test_missing_or_damaged_images_and_unknown_backbones_are_named():
    folder = write_folder()
    test = images.split(folder, ANIMALS, torch.arange(50), size=32, seed=0)[2]
    test.files[0].write_text("cut short")
    with pytest.raises(DataError, match="Cannot read the image"):
        test[0]
    test.files[0].unlink()
    with pytest.raises(DataError, match="antelope holds 2 images"):
        images.split(folder, ANIMALS, torch.arange(50), size=32, seed=0)
    with pytest.raises(SetupError, match="Did you mean 'resnet50'"):
        predictors.torchvision_network("resnet-50", 2, pretrained=False)
