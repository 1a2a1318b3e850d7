"""Models and data sets as people have them."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.smoothing import Certificates, SmoothedClassifier, certify, summarize
from tests.smoothing.models import Function, HalfPlane, at_margins, rows

PAIRS = at_margins([0.6, -0.3, 2.0])
Sample = namedtuple("Sample", "name image kind")


def run(model=None, dataset=PAIRS, **options):
    return certify(model or HalfPlane(), dataset, 0.5, n=500, **options)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda x, y: {"image": x, "id": "a", "kind": y}, {"inputs": "image", "target": "kind"}),
        (lambda x, y: {"pixel_values": x, "labels": torch.tensor(y)}, {}),
        (lambda x, y: {"image": x, "id": "a", "label": y}, {"inputs": "image"}),
        (lambda x, y: {"image": x, "kind": y}, {"target": "kind"}),
        (lambda x, y: (y, x), {"inputs": 1}),
        (lambda x, y: (x, "a", y), {"inputs": 0, "target": 2}),
        (lambda x, y: Sample("a", x, y), {"inputs": "image", "target": "kind"}),
        (lambda x, y: {"a": {"b": x}, "c": [y]}, {"inputs": lambda s: s["a"]["b"], "target": lambda s: s["c"][0]}),
    ],
)
def test_samples_of_any_shape_give_the_rows_of_pairs(form, options):
    assert rows(run(dataset=[form(x, y) for x, y in PAIRS], **options)) == rows(run())


def test_a_table_is_read_by_position():
    table = pd.DataFrame({"x": [x.numpy() for x, _ in PAIRS], "y": [y for _, y in PAIRS]}, index=[7, 5, 3])
    assert rows(run(dataset=table)) == rows(run())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, DataError, r"keys \['image', 'id', 'kind'\].*inputs=, target="),
        ({"inputs": "img"}, DataError, "inputs='img' finds nothing.*'image'"),
        ({"inputs": ["image", "id"]}, SetupError, "one index, one key"),
    ],
)
def test_a_sample_that_leaves_doubt_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        run(dataset=[{"image": x, "id": 0, "kind": y} for x, y in PAIRS], **options)


@pytest.mark.parametrize("form", [lambda x: x, TensorDataset, np.asarray, lambda x: [{"image": row} for row in x]])
def test_inputs_without_labels_get_the_same_radii_and_no_accuracy(form):
    labelled, found = run(), run(dataset=form(torch.stack([x for x, _ in PAIRS])), out="run.tsv")
    assert found.to_frame()[["predict", "radius"]].equals(labelled.to_frame()[["predict", "radius"]])
    assert (found.acr, found.certified_share(0.4)) == (labelled.acr, labelled.certified_accuracy(0.4))
    assert summarize({"a": Certificates.read("run.tsv")}).equals(summarize({"a": labelled}).assign(labelled=False))
    with pytest.raises(SetupError, match=r"no labels.*certified_share"):
        found.certified_accuracy(0)


def test_accuracy_is_over_the_examples_that_have_a_label_and_radii_skip_no_other():
    (x, _), (boundary, _) = at_margins([2.0, 0.0])
    found = run(dataset=[(x, 1), (x, 0), (x, None), (boundary, None)], radii=[0.25])
    assert found.to_frame()["status"].tolist() == ["certified", "skipped", "certified", "abstained"]
    assert (found.to_frame()["correct"].tolist(), found.certified_accuracy(0.25)) == ([1, 0, 0, 0], 0.5)


def one_column(*ending):
    layer = nn.Linear(2, 1, bias=False).double()
    layer.weight.data = HalfPlane().w.data[None]
    return nn.Sequential(layer, *ending)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "outputs"),
    [
        (one_column, None),
        (lambda: one_column(Function(torch.squeeze)), None),
        (lambda: one_column(nn.Sigmoid(), nn.Flatten(0)), None),
        (lambda: Function(lambda x: HalfPlane()(x).softmax(dim=1)[:, 1]), None),
        (lambda: torch.jit.script(one_column()), None),
        (lambda: torch.jit.script(one_column(nn.Sigmoid())), "probabilities"),
        (lambda: one_column(nn.Hardsigmoid()), "probabilities"),
        (lambda: Function(lambda x: (HalfPlane()(x),)), None),
    ],
)
def test_one_logit_or_probability_gives_the_rows_of_two_columns(make, outputs):
    found = run(make(), outputs=outputs, batch_size=33, out="run.tsv")  # the last batch of 100 has one row
    assert rows(found) == rows(run())
    deployed = SmoothedClassifier.from_certificates(make(), found)
    assert deployed(torch.stack([x for x, _ in PAIRS]), seed=0).tolist() == [1, 0, 1]


def test_one_column_is_not_guessed_where_nothing_shows_what_it_is():
    with pytest.raises(SetupError, match=r"logit or a probability.*outputs="):
        run(one_column(nn.Hardsigmoid()))
    with pytest.raises(SetupError, match=r"probabilities outside \[0, 1\]"):
        run(one_column(), outputs="probabilities")


def test_a_hugging_face_model_is_one_output():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_labels=3, output_hidden_states=True, **sizes)
    model, data = transformers.ViTForImageClassification(config).eval(), [(3 * torch.ones(3, 4, 4), 0)]
    found = run(model, data, out="run.tsv")
    assert rows(found) == rows(run(Function(lambda x: model(x).logits), data)) == rows(run(model, data, out="run.tsv"))
    assert found.acr == Certificates.read("run.tsv").acr
    assert SmoothedClassifier(model, 0.5).predict(data[0][0], n=100) == {"logits": rows(found)[0]["predict"]}
    assert SmoothedClassifier(model, 0.5)(data[0][0][None], n=100).item() == rows(found)[0]["predict"] >= 0


def test_many_abstentions_are_explained():
    scattered = [(torch.zeros(10), 0)] * 6
    with pytest.warns(DFDLWarning, match="6 of 6 .* not used to this noise.*SmoothAdvCallback.*DenoisedClassifier"):
        run(nn.Identity(), scattered)


def test_so_is_a_model_that_noise_drives_to_a_wrong_class():
    island = Function(lambda x: 0.1 - x.norm(dim=1))
    with pytest.warns(DFDLWarning, match=r"6 of 8 examples are right without noise.*not used to this noise"):
        run(island, [(torch.zeros(9), 1)] * 6 + [(torch.ones(9), 0)] * 2)


@pytest.mark.filterwarnings("error")
def test_a_model_that_is_wrong_anyway_is_not():
    assert run(dataset=[(x, 1 - y) for x, y in PAIRS * 3]).certified_accuracy(0) == 0


@pytest.mark.filterwarnings("error")
def test_a_few_abstentions_are_not():
    assert run(dataset=at_margins([0] * 5 + [1] * 20)).abstention_rate == 0.2
