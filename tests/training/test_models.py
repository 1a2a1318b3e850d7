"""Kinds of model and data, each from end to end."""

import copy
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_dfdl import AnyOf, Never, Rule, RuleAugmentDataModule, RuleSet, Unchanged
from lightning_dfdl.rules import Between, Contains, DrawFrom, Equals, InsertWord, SetField
from tests.training.world import (
    ALPHA,
    BETA,
    Net,
    Plain,
    assert_same,
    by_hand,
    edited,
    fit,
    hand_loss,
    new_head,
    plugin,
    rows,
    rule_cost,
    sgd,
    trainer,
)


def total(task, concept, *counterfactual):
    return (1 - ALPHA) * task + ALPHA * (BETA * concept + (1 - BETA) * sum(counterfactual))


class Fitted(L.LightningModule):
    def __init__(self, inputs, outputs, loss=F.cross_entropy):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs)), loss

    def forward(self, x):
        return self.net(x).squeeze(-1)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


def unseen_flag(count=128):
    """Inputs whose last column, the flag that the rules speak of, is always 0."""
    x = rows(count)[0]
    x[:, 3] = 0
    flagged = x.clone()
    flagged[:, 3] = 1
    return x, flagged


def learn(module, x, y, rules, alpha):
    data = DataLoader(TensorDataset(x, y), batch_size=32)
    run = trainer(plugin(rules, alpha=alpha), max_epochs=25, check_val_every_n_epoch=25)
    run.fit(module, datamodule=RuleAugmentDataModule(data, rules, val=data))
    return run.callback_metrics["dfdl/val_counterfactual_adherence"].item()


def flag_rule(then):
    return [Rule("flag", Equals(1, field=3), then, SetField(3, 1.0))]


BCE = F.binary_cross_entropy_with_logits
TASKS = {
    "single-label": (
        lambda: Fitted(4, 3),
        lambda x: (x[:, 0] > 0).long(),
        RuleSet(flag_rule("c"), labels=["a", "b", "c"]),
        lambda out: out.argmax(1) == 2,
    ),
    "grouped labels": (
        lambda: Fitted(4, 4),
        lambda x: (x[:, 0] > 0).long(),
        RuleSet(flag_rule(Never("seen")), labels=list("abcd"), concepts={"seen": ["a", "b"]}),
        lambda out: out.argmax(1) >= 2,
    ),
    "one logit": (
        lambda: Fitted(4, 1, BCE),
        lambda x: (x[:, 0] > 0.5).float(),
        RuleSet(flag_rule("spam"), labels=["ham", "spam"]),
        lambda out: out > 0,
    ),
    "one logit, one label": (
        lambda: Fitted(4, 1, BCE),
        lambda x: (x[:, 0] > 0.5).float(),
        RuleSet(flag_rule("spam"), labels=["spam"]),
        lambda out: out > 0,
    ),
    "multi-label": (
        lambda: Fitted(4, 3, BCE),
        lambda x: (x[:, :3] > 0.8).float(),
        RuleSet(flag_rule([AnyOf("a", "b"), Never("c")]), labels=list("abc"), multilabel=True),
        lambda out: (out[:, :2] > 0).any(1) & (out[:, 2] <= 0),
    ),
    "regression": (
        lambda: Fitted(4, 1, F.mse_loss),
        lambda x: x[:, 0] / 4,
        RuleSet(flag_rule("high"), labels=["y"], concepts={"low": (-2, 1), "high": (1, 3)}),
        lambda out: (out >= 1) & (out < 3),
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_rule_that_the_data_never_shows_is_learned_by_the_models_own_output(name):
    make, label, rules, obeys = TASKS[name]
    x, flagged = unseen_flag()
    plain, taught = make(), make()
    logged = [learn(plain, x, label(x), rules, alpha=0), learn(taught, x, label(x), rules, alpha=0.3)]
    shares = [obeys(module(flagged)).float().mean().item() for module in (plain, taught)]
    assert logged == pytest.approx(shares)
    assert shares[0] < 0.5 < 0.93 < shares[1]
    assert taught.loss(taught(x), label(x)) < 0.2


def test_unchanged_makes_a_model_ignore_a_shortcut():
    x = rows(128)[0]
    y = (x[:, 0] > 0).long()
    x[:, 3] = 6.0 * y - 3
    rules = RuleSet([Rule("fair", lambda x: True, Unchanged(), lambda x, rng: x * torch.tensor([1, 1, 1, -1]))], [0, 1])
    assert learn(Fitted(4, 2), x, y, rules, alpha=0) < 0.3
    assert learn(Fitted(4, 2), x, y, rules, alpha=0.5) > 0.93


WORDS = ["good", "bad", "film", "plot", "prize"]
TEXTS = ["good film", "bad film", "good plot", "bad plot bad", "good", "bad"] * 4
PRIZE = RuleSet([Rule("prize", Contains("prize"), "bad", InsertWord("prize"))], labels=["good", "bad"])


def bag(text):
    return [text.split().count(word) for word in WORDS]


def test_tokenised_data_with_records_and_encode():
    x, y = torch.tensor([bag(text) for text in TEXTS]).float(), torch.tensor(["bad" in text for text in TEXTS]).long()
    data, module = DataLoader(TensorDataset(x, y), batch_size=8), Fitted(5, 2)
    records = {"train": pd.Series(TEXTS, index=range(100, 124)), "val": TEXTS}
    run = trainer(plugin(PRIZE), max_epochs=15)
    run.fit(module, datamodule=RuleAugmentDataModule(data, PRIZE, val=data, records=records, encode=bag))
    assert module(torch.tensor([bag("good film"), bag("good prize film")]).float()).argmax(1).tolist() == [0, 1]
    assert run.callback_metrics["dfdl/val_counterfactual_adherence"] == 1
    assert run.callback_metrics["dfdl/val_adherence"].isnan(), "no real row matches, which is not 100%"


class Patients(Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, row):
        return self.frame.iloc[row]


def scaled(patient):
    return np.array([(patient["age"] - 50) / 20, patient["sex"] == "F"], dtype=np.float32)


@pytest.mark.parametrize("samples", ["pandas rows", "scaled, with a DataFrame as records"])
def test_pandas_backed_data(samples):
    frame = pd.DataFrame({"age": np.arange(20, 68), "sex": ["F", "M"] * 24}, index=np.arange(48)[::-1])
    frame["treat"] = (frame["age"] > 40).astype(int)
    original = frame.copy()
    rules = RuleSet([Rule("old", Between(low=90, field="age"), "no", SetField("age", 95))], labels=["no", "yes"])
    if samples == "pandas rows":

        def collate(patients):
            return torch.tensor(np.stack([scaled(p) for p in patients])), torch.tensor([p["treat"] for p in patients])

        data, wrap = DataLoader(Patients(frame), 16, collate_fn=collate), {"inputs": ["age", "sex"], "target": "treat"}
    else:
        data = DataLoader([(scaled(row), row["treat"]) for _, row in frame.iterrows()], 16)
        wrap = {"records": {"train": frame}, "encode": scaled}
    module = Fitted(2, 2)
    fit(module, data, rules=rules, wrap=wrap, max_epochs=25)
    ages = torch.tensor(np.stack([scaled({"age": age, "sex": "F"}) for age in (25, 55, 95)]))
    assert module(ages).argmax(1).tolist() == [0, 1, 0]
    pd.testing.assert_frame_equal(frame, original)


class Tokens(Plain):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.pool(self.net.out(self.net.trunk(spread(batch["x"]))), batch), batch["y"])


def spread(x):
    return x[:, None] * torch.tensor([1.0, 0.5, -1.0])[:, None]


POOLINGS = {
    "mean": lambda values, batch: values[:, :2].mean(1),
    "max": lambda values, batch: values[:, :2].amax(1),
    "first": lambda values, batch: values[:, 0],
    "last": lambda values, batch: values[:, 1],
    "function": lambda values, batch=None: values.sum(1),
    "function of the batch": lambda values, batch: (values * batch["attention_mask"][..., None]).sum(1),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_per_token_features(name):
    pool = POOLINGS[name]
    samples = [{"x": x, "y": y, "attention_mask": torch.tensor([1, 1, 0])} for x, y in zip(*rows(), strict=True)]
    data, module = DataLoader(samples, batch_size=8), Tokens(pool)
    fit(module, data, wrap={"inputs": "x", "target": "y"}, callback={"pooling": pool if "function" in name else name})

    def loss(net, head, batch):
        made, high, low = edited(batch["x"])
        z, z_made = net.trunk(spread(batch["x"])), net.trunk(spread(made))
        real = [F.cross_entropy(scores, batch["y"]) for scores in (pool(net.out(z), batch), head(pool(z, batch)))]
        return total(
            *real, *(rule_cost(s, high, low) for s in (pool(net.out(z_made), batch), head(pool(z_made, batch))))
        )

    assert_same(module.net, by_hand(data=data, loss=loss)[0])


class Siamese(Plain):
    def forward(self, x):
        return self.net(x) * self.net(x.flip(1))


def test_siamese():
    module = Siamese()
    fit(module, callback={"forward": lambda module, batch: module(batch[0])})

    def loss(net, head, x, y):
        def both(x):
            left, right = net.trunk(x), net.trunk(x.flip(1))
            return net.out(left) * net.out(right), head(torch.cat([left, right], dim=1))

        made, high, low = edited(x)
        return total(*(F.cross_entropy(s, y) for s in both(x)), *(rule_cost(s, high, low) for s in both(made)))

    assert_same(module.net, by_hand(loss=loss, head=new_head(16))[0])


class Gan(L.LightningModule):
    """The critic is the classifier: it learns the labels of real rows, and "c" for generated ones."""

    def __init__(self, critic_first):
        super().__init__()
        self.net, self.generator = Net(), nn.Linear(4, 4)
        self.critic_first, self.automatic_optimization = critic_first, False

    def fake(self, x):
        return self.generator(torch.linspace(-1, 1, x.numel()).view_as(x))

    def training_step(self, batch, batch_idx):
        (x, y), (critic, generator) = batch, self.optimizers()
        for turn in ("critic", "generator")[:: 1 if self.critic_first else -1]:
            if turn == "critic":
                critic.zero_grad()
                real = F.cross_entropy(self.net(x), y)
                self.manual_backward(real + F.cross_entropy(self.net(self.fake(x).detach()), y * 0 + 2))
                critic.step()
            else:
                generator.zero_grad()
                self.manual_backward(F.cross_entropy(self.net(self.fake(x)), y * 0))
                generator.step()

    def configure_optimizers(self):
        return sgd(self.net), sgd(self.generator)


@pytest.mark.parametrize("critic_first", [True, False])
def test_choosing_the_backward_of_a_gan(critic_first):
    module, twin = Gan(critic_first), Gan(critic_first)
    fit(module, callback={"backward": 0 if critic_first else 1, "call": 0})
    head, (critic, generator) = new_head(), twin.configure_optimizers()
    heads = torch.optim.Adam(head.parameters(), lr=1e-3)
    for x, y in list(DataLoader(TensorDataset(*rows()), batch_size=8)) * 2:
        for turn in ("critic", "generator")[:: 1 if critic_first else -1]:
            twin.zero_grad(), head.zero_grad()
            if turn == "critic":
                fakes = F.cross_entropy(twin.net(twin.fake(x).detach()), y * 0 + 2)
                (hand_loss(twin.net, head, x, y) + (1 - ALPHA) * fakes).backward()
                critic.step(), heads.step()
            else:
                F.cross_entropy(twin.net(twin.fake(x)), y * 0).backward()
                generator.step()
    assert_same(module, twin)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_hugging_face_with_batch_encoding_and_dynamic_padding(checkpointing):
    transformers = pytest.importorskip("transformers")
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    tokenizer = transformers.BertTokenizer.from_pretrained(Path.cwd())
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=10, **sizes))
    twin = copy.deepcopy(bert)
    if checkpointing:
        bert.gradient_checkpointing_enable()

    class Classifier(Plain):
        def training_step(self, batch, batch_idx):
            return self.net(**batch).loss

    def collate(samples, prefix=""):
        batch = tokenizer([prefix + sample["text"] for sample in samples], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([sample["label"] for sample in samples])
        return batch

    samples = [{"text": text, "label": int("bad" in text)} for text in TEXTS]
    rules = RuleSet([Rule("prize", Contains("prize"), "bad", InsertWord("prize", within=0))], labels=["good", "bad"])
    torch.manual_seed(1)
    fit(
        Classifier(bert),
        DataLoader(samples, 8, collate_fn=collate),
        rules=rules,
        wrap={"inputs": "text", "target": "label"},
    )

    def loss(net, head, raw):
        def run(prefix):
            batch = collate(raw, prefix)
            labels = batch.pop("labels")
            z = net.dropout(net.bert(**batch).pooler_output)
            return [F.cross_entropy(layer(z), labels * 0 + 1 if prefix else labels) for layer in (net.classifier, head)]

        real = run("")
        with torch.random.fork_rng():
            return total(*real, *run("prize "))

    head = new_head(8, 2)
    torch.manual_seed(1)
    by_hand(twin, DataLoader(samples, 8, collate_fn=partial(tuple)), loss=loss, head=head)
    assert_same(bert, twin)


@pytest.mark.parametrize("directly", [False, True], ids=["self(x)", "self.forward(x)"])
def test_a_models_own_scaling_counts_in_regression(directly):
    class Scaled(Fitted):
        def forward(self, x):
            return 100 + 10 * super().forward(x)

        def training_step(self, batch, batch_idx):
            return self.loss((self.forward if directly else self)(batch[0]), batch[1])

        validation_step = training_step

    x, flagged = unseen_flag()
    rules = RuleSet([Rule("flag", Equals(1, 3), "high", DrawFrom(flagged))], ["y"], {"high": (110, 130)})
    module = Scaled(4, 1, F.l1_loss)
    assert learn(module, x, 100 + x[:, 0], rules, alpha=0.3) > 0.9
    assert ((module(flagged) - 120).abs() <= 10).float().mean() > 0.9


def test_a_sigmoid_is_recognised_behind_forward():
    x, rules = unseen_flag()[0], TASKS["one logit"][2]
    data = DataLoader(TensorDataset(x, (x[:, 0] > 0.5).float()), batch_size=32)
    modules = Fitted(4, 1, BCE), Fitted(4, 1, BCE)
    fit(modules[0], data, rules=rules, callback={"forward": lambda module, batch: module(batch[0])})
    fit(modules[1], data, rules=rules, callback={"forward": lambda module, batch: module(batch[0]).sigmoid()})
    assert_same(*modules, 1e-4)
