"""Certificates and CARD's files as releases wrote them. They open whole, and no row of theirs is taken on trust."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_dfdl import CARDReasoner, Certificates, ClauseSet, DFDLWarning, SmoothedClassifier, certify
from lightning_dfdl.errors import SetupError
from tests.smoothing.models import rows, seven_examples, small_mlp

STORED, OUT = Path(__file__).with_name("stored"), Path("run.tsv")
SINGLE = {"model": small_mlp().float(), "dataset": [(x.float(), y) for x, y in seven_examples()]}
RUNS = {
    "certificates-1-radii.tsv": {"radii": [0.25, 0.75]},
    "certificates-2.tsv": {"bound": "runner-up", "tolerance": 0.05},
    "certificates-2-radii.tsv": {"radii": [0.25, 0.75], **SINGLE},
}


def run(name, **change):
    return certify(**{"model": small_mlp(), "dataset": seven_examples(), "sigma": 0.5, "n": 4000} | RUNS[name] | change)


@pytest.mark.parametrize("name", RUNS)
def test_an_older_file_is_kept_and_its_rows_are_counted_again(name):
    first_line, columns, row, *others = (STORED / name).read_text().splitlines(keepends=True)
    cells = row.split("\t")
    cells[3] = "1.5"  # as rounded products can inflate it
    OUT.write_text(former := "".join([first_line, columns, "\t".join(cells), *others[:2]]))
    Path("run.tsv.old").write_text("another")
    with pytest.warns(DFDLWarning, match=r"counted again.*run\.tsv\.old1"):
        found = rows(run(name, out=OUT))
    assert found == rows(run(name)) == rows(Certificates.read(OUT)) == rows(run(name, out=OUT))
    assert [path.read_text() for path in sorted(Path().glob("run.tsv.old*"))] == ["another", former]


@pytest.mark.parametrize("name", ["certificates-2.tsv", "certificates-2-radii.tsv"])
def test_a_seed_gives_the_rows_that_it_gave_in_format_2(name):
    assert rows(run(name)) == rows(Certificates.read(STORED / name))


@pytest.mark.parametrize("name", RUNS)
def test_an_older_file_of_another_run_is_left_alone(name):
    OUT.write_bytes(former := (STORED / name).read_bytes())
    for change, message in [({"seed": 1}, "seed=0"), ({"model": nn.Linear(6, 3)}, "its weights differ")]:
        with pytest.raises(SetupError, match=message):
            run(name, out=OUT, **change)
    assert OUT.read_bytes() == former and not list(Path().glob("*.old*"))


@pytest.mark.parametrize("name", RUNS)
def test_an_older_file_deploys_and_says_what_it_does_not_record(name):
    stored, (x, _) = Certificates.read(STORED / name), seven_examples()[0]
    with pytest.warns(DFDLWarning, match="do not record torch's precision switches"):
        smoothed = SmoothedClassifier.from_certificates(RUNS[name].get("model", small_mlp()), stored)
    assert (len(stored), smoothed.predict(x, seed=0)) == (7, rows(stored)[0]["predict"])


def test_pickles_of_a_model_whose_output_was_under_logits():
    old = pickle.loads((STORED / "smoothing-objects-2.pickle").read_bytes())
    now = certify(nn.Identity(), [(torch.tensor([2.0, 0]), 0), (torch.tensor([0, 0.5]), 1)], 0.5, n=500)
    assert type(old["certificates"]) is Certificates
    assert (rows(old["certificates"]), old["certificates"].settings) == (rows(now), now.settings)
    assert old["smoothed"].predict(torch.tensor([0, 3.0])) == 1


def test_clauses_with_log_costs_and_ties_and_their_fitted_reasoner():
    s = torch.tensor([[0.9, 0.25, 0.05]])
    cat, whale = -(s[0, 0].log() + (1 - s[0, 1]).log()).item() / 2, -s[0, 1].log().item()
    for reasoner, (coat, other) in [
        (CARDReasoner(ClauseSet.from_file(STORED / "clauses-1-log.txt")), (2, 0.5)),
        (CARDReasoner.load_from_checkpoint(STORED / "reasoner-1-log.ckpt"), (2.322479, 0.577787)),
    ]:
        assert reasoner.penalties(s)[0].tolist() == pytest.approx([coat * cat, coat * whale + other * 0.95], rel=1e-5)
