from pathlib import Path

import pytest
import torch

from benchmarks.word_methods import METHODS, Comparison
from lightning_dfdl.card import CARDPipeline, ClauseSet
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import Certificates
from lightning_dfdl.tasks.recipe import trainer_options
from lightning_dfdl.tasks.words.contest import MAIN
from lightning_dfdl.tasks.words.data import Sizes, load
from lightning_dfdl.tasks.words.training import Workshop
from tests.tasks.recipes import run_recipe
from tests.tasks.words.test_data import write_letters
from tests.test_launching import enter_slurm


def test_without_data_the_recipe_certifies_a_stand_in():
    metrics, shown = run_recipe("word50", "--quick", "--width", "64", "--sigma", "0.12")
    accuracy = {(row["level"], row["model"]): row["r = 0"] for row in metrics["results"]}
    assert accuracy["word", "pseudo-trained"] > 0.2
    assert accuracy["character", "pseudo-trained"] > accuracy["character", "letter network"]
    assert "stand-in" in shown
    assert "Word50" not in shown + str(metrics)
    assert len(ClauseSet.from_file("out/clauses/pseudo-trained.txt")) == 1600
    assert Path("out/certified_accuracy.png").exists()
    (rows,) = Path("out").glob("*/rows.pseudo-trained.tsv")
    assert Certificates.read(rows).certified_accuracy(0) == accuracy["word", "pseudo-trained"]


def test_with_letters_radii_and_an_ensemble_and_a_second_run_trains_nothing(monkeypatch):
    write_letters()
    enter_slurm(monkeypatch)
    Path("hpc_ckpt_1.ckpt").write_text("another job's, which no Trainer may open")
    command = ("word50", "--quick", "--data", ".", "--width", "32", "--radii", "0,0.5", "--sween", "2")
    metrics, _ = run_recipe(*command)
    assert (metrics["settings"]["data"], metrics["settings"]["sigma"]) == ("handwritten words", 1)
    by_model = {row["model"]: row for row in metrics["results"] if row["level"] == "word"}
    assert by_model["SWEEN of 2"]["r = 0.5"] > 0.5
    assert "average radius" not in by_model[MAIN]
    files = {path: path.read_bytes() for path in Path("out").glob("*/rows*.tsv")}
    monkeypatch.delattr("lightning.Trainer.fit")
    assert run_recipe(*command)[0] == metrics
    assert {path: path.read_bytes() for path in Path("out").glob("*/rows*.tsv")} == files
    with pytest.raises(AttributeError, match="fit"):
        run_recipe(*command, "--sigma", "0.9")


def test_an_unreachable_radius_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(Workshop, "word_network")
    with pytest.raises(SetupError, match="It needs n="):
        run_recipe("word50", "--quick", "--radii", "1")


def test_the_contest_gives_what_each_method_gives_alone():
    write_letters()
    words, options = load(Path(), Sizes(4, 2, 1), seed=0), trainer_options("cpu", 1) | {"enable_progress_bar": False}
    workshop = Comparison(words, 1.0, 16, epochs=2, rows_per_class=5, reasoner_epochs=1, copies=1, options=options)
    contest = workshop.contest(METHODS, ensembles=[2], by_letter=["attr1"])
    x = words.test.images + torch.randn(words.test.images.shape)
    outputs = contest(x)
    for pipeline in contest.pipelines:
        for name, logits in CARDPipeline.forward(pipeline, x).items():
            torch.testing.assert_close(outputs[name], logits)
    assert not torch.allclose(outputs["all weights 1"], outputs["unreliable with all weights 1"])
    torch.testing.assert_close(outputs["SWEEN of 2"], contest.ensembles["SWEEN of 2"](x))
    third_letters = [ord(words.words[word][2]) - ord("a") for word in outputs["attr1"].argmax(dim=1)]
    assert outputs["attr1 letter 3"].argmax(dim=1).tolist() == third_letters
    labels = contest.examples(words.test)[0][1]
    assert labels.keys() == outputs.keys()
    assert (labels[MAIN], labels["attr1 letter 4"]) == (0, ord("l") - ord("a"))
