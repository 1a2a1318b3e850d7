"""A user's copy of a recipe must keep working. ``released/`` holds those of 0.1.0, and is never edited."""

from pathlib import Path

import pytest

from tests.tasks.animals.test_animals import write_folder
from tests.tasks.recipes import run_recipe
from tests.tasks.words.test_data import write_letters

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize(
    ("name", "options"),
    [("synthetic_predicates", ("--predicates", "cross")), ("medication", ()), ("toxicity", ("--batch-size", "128"))],
)
def test_a_default_run_gives_the_figures_of_the_released_recipe_and_an_audit(name, options):
    released, _ = run_recipe(str(RELEASED / f"{name}.py.txt"), "--quick", *options)
    assert not list(Path("out").glob("report*.html"))
    assert run_recipe(name, "--quick", *options)[0] == released
    assert len(list(Path("out").glob("report*.html"))) == 1


def test_the_released_word50_runs():
    write_letters()
    options = ("--quick", "--data", ".", "--width", "16", "--epochs", "1", "--n", "10", "--sween", "2")
    metrics, _ = run_recipe(str(RELEASED / "word50.py.txt"), *options)
    assert {"SWEEN of 2", "pseudo-trained"} <= {row["model"] for row in metrics["results"]}


def test_the_released_awa2_runs():
    write_folder()
    metrics, _ = run_recipe(str(RELEASED / "awa2.py.txt"), "--quick", "--data", ".", "--n", "10")
    assert len(metrics["results"]) == 6


def test_the_released_car_racing_runs():
    pytest.importorskip("gymnasium")
    options = ("--quick", "--episodes", "3", "--controller-episodes", "1")
    baseline, guided = run_recipe(str(RELEASED / "car_racing.py.txt"), *options)[0]["results"]
    assert (baseline["variant"], guided["variant"]) == ("baseline", "steer-back")
    assert guided["controller frames"] > 0
