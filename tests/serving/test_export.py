"""The wrapped model: eagerly, under torch.export and in ONNX Runtime."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import MinMaxScaler, QuantileTransformer, StandardScaler
from torch import nn

from lightning_dfdl import Guard
from lightning_dfdl.errors import DataError, DFDLWarning, RuleError, SetupError
from lightning_dfdl.rules import (
    AtLeast,
    AtMost,
    Between,
    Compare,
    Contains,
    Equals,
    Implies,
    Missing,
    Never,
    NotTogether,
    OneOf,
    RuleSet,
    SetField,
    Unchanged,
)
from lightning_dfdl.serving.arrays import Form
from lightning_dfdl.serving.graph import _enforced
from tests.serving import worlds
from tests.serving.worlds import must

export = partial(torch.export.export, strict=False)
FIELDS = ["age", "sex", "amount", "savings", "housing"]
HOUSING = {"housing": ["own", "rent", "free"]}
MINOR = Between(high=18, field="age", include_high=False)
THIN = Compare("amount", ">", "savings", 20) | Missing("savings")
TENANT = ~OneOf(["own"], "housing") & Between(low=37.8, field="age", include_low=False)
FAIR = must("fair", Unchanged(within=0.01), counterfactual=SetField("sex", choices=[1, 2]))
TASKS = {
    "single": RuleSet(
        [
            must("minors", Never("a"), MINOR),
            must("thin", AtLeast("c", 0.3), THIN),
            must("rent", Never("c"), TENANT),
            FAIR,
        ],
        list("abc"),
    ),
    "multi-label": RuleSet(
        [
            must("up", Implies("a", "b")),
            must("minors", Never("b"), MINOR),
            must("apart", NotTogether("c", "d"), TENANT),
            must("thin", AtLeast("c", 0.7), THIN),
        ],
        list("abcd"),
        multilabel=True,
    ),
    "regression": RuleSet(
        [must("minors", AtMost("y", 0.3), MINOR), must("thin", Never("mid"), THIN)],
        ["y"],
        {"mid": (-0.5, 0.7), "top": (0.7, 9)},
    ),
}


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    columns = [
        rng.choice([16, 18, 37.8, 50], rows),
        rng.integers(1, 3, rows),
        rng.integers(0, 5, rows) * 1000,
        rng.integers(0, 4, rows) * 50,
        rng.integers(0, 3, rows),
    ]
    return torch.tensor(np.stack(columns, 1), dtype=torch.float32)


def network(width, *ending):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, width), *ending).eval()
    model[2].weight.data *= 8
    return model


def scaler():
    return StandardScaler().fit(pd.DataFrame(people(200).double().numpy(), columns=FIELDS))


def served(task, **options):
    rules = TASKS[task]
    guard = Guard(rules, **options)
    return guard.wrap(network(len(rules.labels)), scaler=scaler(), categories=HOUSING, decisions=True)


def session(module, folder):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("torch", minversion="2.9")  # as the extra `onnx` asks
    module.to_onnx(folder / "model.onnx", people(1))
    opened = runtime.InferenceSession(folder / "model.onnx")
    return lambda inputs: opened.run(None, {"inputs": inputs.numpy()})


@pytest.mark.parametrize("task", TASKS)
def test_onnx_runtime_gives_the_same_decisions_at_any_batch_size(task, tmp_path):
    module = served(task, on_failure="abstain")
    run = session(module, tmp_path)
    for rows in (1, 500):
        inputs = people(rows, rows)
        inputs[5:7, 0], inputs[7:9, 4] = torch.nan, 7
        decided, (scores, predictions) = module.decide(inputs), run(inputs)
        np.testing.assert_allclose(predictions, decided.predictions, atol=1e-5)
        np.testing.assert_allclose(scores, decided.scores, atol=1e-4)
    assert decided.changed_by[:, :2].sum() > 30 and decided.abstained[5:7].all()


def test_a_graph_fails_on_a_row_that_has_no_answer(tmp_path):
    module = Guard(RuleSet([must("minors", "no", MINOR)], ["yes", "no"])).wrap(network(1), FIELDS)
    program = export(module, (people(4),), dynamic_shapes=({0: torch.export.Dim("rows", max=10**9)},)).module()
    inputs = people(9)
    torch.testing.assert_close(program(inputs), module(inputs))
    inputs[6, 0] = torch.nan
    with pytest.raises(DataError, match=r"row 6.*'minors' reads 'age'"):
        module(inputs)
    with pytest.raises((IndexError, RuntimeError)):
        program(inputs)
    run = session(module, tmp_path)
    with pytest.raises(Exception, match="idx=7"):
        run(inputs)


@pytest.mark.parametrize(
    "make",
    [worlds.single, partial(worlds.multi, bounds=True), partial(worlds.multi, hierarchy=True), worlds.regression],
    ids=["single", "clauses", "hierarchy", "regression"],
)
def test_the_graph_needs_no_solver_where_it_says_so(make):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rules = make(rng, outputs=["logits", "probabilities"][seed % 2])
        guard, (scores, records) = Guard(rules, on_failure="abstain"), worlds.batch(rules, rng)
        matches = torch.tensor(guard.conditions.match(records)[0])
        form, failed = Form(rules.outputs == "logits", "float32", "float16"), torch.zeros(len(scores), dtype=bool)
        found, *_ = _enforced(guard.enforcer, torch.tensor(scores), matches, {}, failed, form, stop=False)
        if not guard.enforcer.searched:
            np.testing.assert_allclose(found, guard.apply(scores, records).scores, atol=1e-5)


def test_rules_in_raw_units_go_with_a_model_that_scales_its_inputs():
    module, inputs = served("regression"), people(50)
    frame = pd.DataFrame(inputs.numpy(), columns=FIELDS)
    plain = module.model(torch.tensor(scaler().transform(frame.astype(float)), dtype=torch.float32))
    expected = Guard(TASKS["regression"]).apply(plain, frame)
    torch.testing.assert_close(module(inputs)[0], expected.scores)
    assert expected.changed.any()


@pytest.mark.parametrize("other", [QuantileTransformer(n_quantiles=9), MinMaxScaler(clip=True)])
def test_a_scaler_that_is_not_linear_is_run_whole_and_never_traced(other):
    rules, inputs = RuleSet([must("never", AtMost("y", 1e9))], ["y"], regression=True), people(50).nan_to_num()
    module = Guard(rules).wrap(model := network(1), FIELDS, scaler=other.fit(inputs[:20].numpy()))
    torch.testing.assert_close(module(inputs), model(torch.tensor(other.transform(inputs.numpy()))))
    with pytest.raises(SetupError, match="more than scale and shift"):
        export(module, (inputs,))


def test_unchanged_holds_exactly_even_where_another_must_reads_the_field():
    women = must("women", Never("a"), Equals(2, "sex") & MINOR)
    module = Guard(RuleSet([FAIR, women], list("abc"))).wrap(network(3), scaler=scaler())
    inputs, swapped = people(200), people(200)
    swapped[:, 1] = 3 - swapped[:, 1]
    assert torch.equal(module(inputs), module(swapped))
    assert (module(inputs).argmax(1) != 0)[inputs[:, 0] < 18].all()
    assert not torch.equal(module.model(inputs), module.model(swapped))


def test_unchanged_leaves_alone_the_rows_that_it_does_not_match():
    rule = must("fair", Unchanged(), MINOR, counterfactual=SetField("housing", choices=HOUSING["housing"]))
    model, inputs = network(3), people(60) / torch.tensor([1, 1, 1000, 100, 1])
    module, minors = Guard(RuleSet([rule], list("abc"))).wrap(model, FIELDS, categories=HOUSING), inputs[:, 0] < 18
    moved = inputs.clone()
    moved[:, 4] = (moved[:, 4] + 1) % 3
    assert torch.equal(module(inputs)[~minors], model(inputs)[~minors])
    assert torch.equal(module(inputs)[minors], module(moved)[minors])
    assert module.decide(inputs).reasons == [["fair"] if minor else [] for minor in minors]


def test_unchanged_is_refused_under_dropout():
    module = Guard(RuleSet([FAIR], list("abc"))).wrap(network(3, nn.Dropout()).train(), FIELDS)
    with pytest.raises(SetupError, match="eval"):
        module(people(4))


def test_each_must_that_cannot_go_is_named():
    rules = [
        must("words", "a", Contains("prize", "text")),
        must("code", "a", lambda record: record["age"] > 90),
        must("text", "a", Equals("own", "housing")),
        must("overlap", [AtLeast("ab", 0.5), AtMost("a", 0.2)]),
        must("minors", "b", MINOR),
    ]
    module = Guard(RuleSet(rules, list("abc"), {"ab": ["a", "b"]})).wrap(network(3), FIELDS)
    assert sorted(module.unexportable) == ["code", "overlap", "text", "words"]
    with pytest.raises(RuleError, match="'words' cannot be exported"):
        export(module, (people(4),))


def test_a_final_sigmoid_is_seen_eagerly_and_under_export():
    rules, inputs = RuleSet([must("minors", "yes", MINOR)], ["no", "yes"]), people(20)
    model = network(1, nn.Sigmoid(), nn.Flatten(0))
    program = export(Guard(rules).wrap(model, FIELDS), (inputs,)).module()
    for module in (program, Guard(rules).wrap(model, FIELDS)):
        expected = torch.where((inputs[:, 0] < 18) & (model(inputs) <= 0.5), 1.0, model(inputs))
        assert torch.equal(module(inputs), expected) and not torch.equal(expected, model(inputs))
    with pytest.warns(DFDLWarning, match="ends in a sigmoid"):
        Guard(RuleSet(rules, rules.labels, outputs="logits")).wrap(model, FIELDS)(inputs)
    with pytest.raises(SetupError, match="outputs='logits'"):
        export(Guard(rules).wrap(network(1, nn.Hardtanh(0, 1)), FIELDS), (inputs,))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_does_not_freeze_its_example():
    module = served("multi-label")
    traced = torch.jit.trace(module, (people(3),), check_trace=False)
    assert torch.equal(traced(people(40, 1))[1], module(people(40, 1))[1])


def test_a_text_model_takes_records_beside_its_named_inputs():
    guard = Guard(RuleSet([must("prize", "spam", Contains("prize"))], ["ham", "spam"], outputs="logits"))
    module = guard.wrap(lambda input_ids: {"logits": torch.tensor([[2.0, 0.0]]).expand(len(input_ids), 2)})
    assert module(input_ids=torch.ones(2, 4), records=["hello", "a prize"]).argmax(1).tolist() == [0, 1]
