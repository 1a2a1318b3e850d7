from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchmetrics.functional import classification

from lightning_dfdl.errors import SetupError
from lightning_dfdl.tasks.medication import codes
from lightning_dfdl.tasks.medication.gbert import GBert, VisitEncoder, Vocabulary
from lightning_dfdl.tasks.medication.indications import Group, rules_of
from lightning_dfdl.tasks.medication.made_up import made_up
from lightning_dfdl.tasks.medication.ontology import HEADS, Ontology, OntologyEmbedding
from lightning_dfdl.tasks.medication.scoring import per_visit
from lightning_dfdl.tasks.medication.visits import Omissions, Visit, as_samples, split_by_patient
from tests.tasks.recipes import run_recipe

KNOWN, LABELS = ["25001", "25002", "4019", "4280"], ["A10A", "A10B", "C09A"]
VISITS = [
    Visit("p", "2002", ("4019", "4280"), ("C09A",)),
    Visit("p", "2001", ("25001",), ("A10B",)),
    Visit("p", "2002", ("4019",), ("C09A",)),
    Visit("p", "2003", ("25002",), ("A10B",)),
    Visit("q", "2001", ("4280",), ("C09A",)),
]


def scrambled(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.5)
    return module.eval()


def logits_of(visits, rows=slice(None)):
    vocabulary = Vocabulary.of(KNOWN, LABELS)
    model = scrambled(GBert(VisitEncoder(vocabulary, 8, 0.0), 0))
    return model(vocabulary.encode([record for record, _ in as_samples(visits, LABELS)][rows]))


def test_a_visits_drugs_reach_only_the_same_patients_later_visits():
    edited = [replace(VISITS[0], drugs=("A10A",)), *VISITS[1:]]
    changed = (logits_of(VISITS) - logits_of(edited)).abs().amax(dim=1) > 1e-5
    assert changed.tolist() == [False, False, False, True, False]


def test_a_row_does_not_depend_on_its_batch():
    alone = torch.cat([logits_of(VISITS, slice(row, row + 1)) for row in range(len(VISITS))])
    assert torch.allclose(logits_of(VISITS), alone, atol=1e-4)


def test_the_embedding_is_graph_attention_applied_twice():
    ontology = Ontology(KNOWN, codes.icd9_path)
    layer = scrambled(OntologyEmbedding(ontology, 8))

    def attend(state, neighbours):
        own, others = layer.project(state).view(HEADS, -1), layer.project(torch.stack(neighbours)).view(-1, HEADS, 2)
        scores = F.leaky_relu((own * layer.attention[0]).sum(-1) + (others * layer.attention[1]).sum(-1), 0.2)
        return (scores.softmax(dim=0)[..., None] * others).sum(dim=0).flatten()

    def enriched(name):
        paths = [codes.icd9_path(code) for code in KNOWN]
        children = {path[path.index(name) + 1] for path in paths if name in path[:-1]}
        return attend(layer.nodes[ontology.nodes[name]], [layer.nodes[ontology.nodes[n]] for n in (name, *children)])

    for code, depth in (("25001", 4), ("25099", 3), ("V700", 1)):  # the last two are unknown, and keep their ancestors
        path = [enriched(name) for name in codes.icd9_path(code)[:depth]]
        assert torch.allclose(layer(ontology.encode([[code]]))[0, 0], attend(path[-1], path), atol=1e-5)


def test_the_figures_are_those_of_each_visit_alone():
    logits = torch.randn(20, 9, generator=torch.Generator().manual_seed(0))
    targets = (
        (torch.rand(20, 9, generator=torch.Generator().manual_seed(1)) < 0.3).long().index_fill(1, torch.tensor(0), 1)
    )
    for chances, target, row in zip(
        logits.sigmoid(), targets, per_visit(logits, targets.float()).to_numpy(), strict=True
    ):
        expected = (
            classification.binary_jaccard_index(chances, target, 0.3),
            classification.binary_f1_score(chances, target, 0.3),
            classification.binary_average_precision(chances, target),
        )
        assert row == pytest.approx([float(value) for value in expected], abs=1e-6)


def test_no_patient_is_in_two_parts():
    visits = made_up(0)[0]
    parts = split_by_patient(visits, 0)
    assert [len({visit.patient for visit in part}) for part in parts] == [80, 20, 20]
    assert sum(map(len, parts)) == len(visits)


def test_rules_are_soft_or_exact_and_may_depend_on_the_person():
    omitted = Omissions()
    table = {Group("250"): {"A10A": 1, "A10B": 3, "Z99Z": 9}, Group("401", "F", 18, 65): {"C09A": 1}}
    soft, exact = (rules_of(table, LABELS, KNOWN, omitted, exact=exact) for exact in (False, True))
    assert (soft[0].then[0], exact[0].then[0]) == ({"A10A": 0.25, "A10B": 0.75}, "A10B") and "Z99Z" in str(omitted)
    people = [("F", 65), ("F", 66), ("M", 30), ("", float("nan"))]
    matched = [soft.match({"diagnoses": ["4019"], "sex": sex, "age": age})[1] for sex, age in people]
    assert matched == [True, False, False, False]


def test_a_counterfactual_swaps_within_the_category_and_holds_the_rules_diagnosis():
    rules = rules_of({Group("250"): {"A10B": 1}, Group("401"): {"C09A": 1}}, LABELS, KNOWN, Omissions())
    made = [rule.counterfactual({"diagnoses": ["25001"]}, np.random.default_rng(0)) for rule in rules]
    assert [sorted(visit["diagnoses"]) for visit in made] == [["25002"], ["25002", "4019"]]


def test_a_quick_run_says_that_it_is_made_up():
    metrics, shown = run_recipe("medication", "--quick", "--search", "2", "--variants", "baseline,mapped,dfdl")
    assert [row["variant"] for row in metrics["results"]] == ["baseline", "mapped", "dfdl"]
    assert (
        "made-up" in shown and "No medical advice" in shown and all(row["PR-AUC"] > 0.5 for row in metrics["results"])
    )


def test_without_data_the_recipe_says_where_it_is_published():
    with pytest.raises(SetupError, match=r"(?s)PRESCRIPTIONS.*physionet\.org"):
        run_recipe("medication")


@pytest.mark.realdata
def test_the_recipe_runs_on_the_open_demo(real_data):
    files = {"--data": "mimic3_demo", "--drug-map": "atc/mimic3_demo_drug_to_atc.csv"}
    files["--rules"] = "indications/rules_icd9_to_atc3.csv"
    metrics, _ = run_recipe("medication", "--quick", *(f"{flag}={real_data / path}" for flag, path in files.items()))
    assert metrics["settings"]["left out"]["drugs without an ATC class were left out"] > 0
    assert all(0 < row["PR-AUC"] < 1 for row in metrics["results"])
