"""Word lists for a Hugging Face token classifier, against the tokenizer's own alignment of whole sentences."""

import pickle

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_dfdl import DFDLError, DFDLWarning, RuleLoader, RuleSet, audit
from lightning_dfdl.rules import word_list_rules
from tests.training.world import fit

transformers = pytest.importorskip("transformers")
TAGS = ["O", "B-place", "I-place", "B-person", "I-person"]
LISTS = {"place": ["New York", "York", "New Yorkshire"], "person": ["Anna", "Ann York"]}
PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] a we saw in rome bob new york ann ##a ##shire ##s"
SENTENCES = [
    ("we saw Bob in Rome", [0, 0, 3, 0, 1]),
    ("we saws", [0, 0]),
    ("in Romes", [0, 1]),
    ("Bob saw a", [3, 0, 0]),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    (vocabulary := tmp_path_factory.mktemp("tokenizer") / "vocab.txt").write_text("\n".join(PIECES.split()))
    return transformers.BertTokenizerFast(str(vocabulary))


def sample(tokenizer, text, tags, **options):
    encoded = tokenizer(text.split(), is_split_into_words=True, **options)
    words = encoded.word_ids()
    return {**encoded, "labels": [-100 if own in (None, words[n - 1]) else tags[own] for n, own in enumerate(words)]}


def loader(tokenizer, copies=1):
    samples = [sample(tokenizer, *sentence) for sentence in SENTENCES] * copies
    return DataLoader(samples, batch_size=16, collate_fn=transformers.DataCollatorForTokenClassification(tokenizer))


def test_where_is_the_first_piece_of_each_word_of_the_longest_whole_name(tokenizer):
    rules = word_list_rules(LISTS, tokenizer, dict(enumerate(TAGS)))
    row = sample(tokenizer, "Anna saw Annas in New Yorkshire Ann York York Yorks", [3, 0, 0, 0, 1, 2, 3, 4, 1, 0])
    assert [rule.name for rule in rules] == TAGS[1:]
    for rule in rules:
        assert rule.where(row).tolist() == [tag == TAGS.index(rule.then) for tag in row["labels"]]


@pytest.mark.parametrize("options", [{}, {"padding": "max_length", "max_length": 12}], ids=["ragged", "padded"])
def test_a_counterfactual_is_what_the_tokenizer_makes_of_the_new_sentence(tokenizer, options):
    generator, rng, seen = word_list_rules(LISTS, tokenizer, TAGS)[0].counterfactual, np.random.default_rng(0), set()
    for text, tags in SENTENCES * 20:
        old = sample(tokenizer, text, tags, **options)
        made = generator({key: old[key] for key in old if key != "labels"}, rng, old["labels"])
        words = tokenizer.decode(made.record["input_ids"], skip_special_tokens=True)
        new_tags = [tag for tag in made.target if tag != -100]
        assert {**made.record, "labels": made.target} == sample(tokenizer, words, new_tags, **options)
        assert [word for word, tag in zip(words.split(), new_tags, strict=True) if not tag] == [
            word for word, tag in zip(text.split(), tags, strict=True) if not tag
        ]
        seen |= set(zip(words.split(), new_tags, strict=True))
    assert {pair for pair in seen if pair[1]} == {
        ("new", 1),
        ("york", 2),
        ("york", 1),
        ("yorkshire", 2),
        ("anna", 3),
        ("ann", 3),
        ("york", 4),
    }


def test_a_full_row_among_padded_ones_keeps_its_length(tokenizer):
    rows = [sample(tokenizer, *sentence, padding="max_length", max_length=7) for sentence in SENTENCES * 8]
    rows = [{key: torch.tensor(values) for key, values in row.items()} for row in rows]
    rules = RuleSet(word_list_rules(LISTS, tokenizer, TAGS), TAGS)
    ((batch, made),) = RuleLoader(DataLoader(rows, batch_size=32), rules, target="labels")
    assert made.batch["input_ids"].shape == batch["input_ids"].shape and len(made.rows)


class Classifying(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        self.model = transformers.BertForTokenClassification(
            transformers.BertConfig(vocab_size=17, num_labels=5, **sizes)
        )

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def test_a_model_learns_names_that_its_data_never_shows(tokenizer):
    rules = RuleSet(word_list_rules({"place": ["New Yorkshire"], "person": ["Anna"]}, tokenizer, TAGS), TAGS)
    fit(module := Classifying(), loader(tokenizer, 16), rules=rules, wrap={"target": "labels"}, max_epochs=8)
    encoded = tokenizer(["we saw Anna in New Yorkshire"], return_tensors="pt")
    assert module.model.eval()(**encoded).logits[0, [3, 6, 7]].argmax(dim=1).tolist() == [3, 1, 2]
    result = audit(module.model, loader(tokenizer, 4), rules, target="labels")
    assert result.table["counterfactuals"].min() > 0 and result.counterfactual_adherence > 0.95


def test_a_sheet_holds_word_lists(tokenizer, tmp_path):
    (path := tmp_path / "names.csv").write_text(
        'name,when,then,level\ntowns,"text contains ""New York"", York, Anna",Place,\n'
        "staff,text contains Anna,person,must\n"
    )
    rules = RuleSet.from_file(path, TAGS, tokenizer=tokenizer)
    assert [(rule.name, rule.then, rule.level) for rule in rules] == [
        ("towns", "B-place", "should"),
        ("towns (later words)", "I-place", "should"),
        ("staff", "B-person", "must"),
    ]
    assert rules.match(tokenizer("Anna")) == [False, False, True]
    path.write_text("name,when,then\nodd,text contains York,never place\n")
    with pytest.raises(DFDLError, match="'odd' is no word list"):
        RuleSet.from_file(path, TAGS, tokenizer=tokenizer)


def test_the_fingerprint_follows_the_names_and_outlives_pickling(tokenizer):
    first, second = (RuleSet(word_list_rules({"place": [name]}, tokenizer, TAGS), TAGS) for name in ("York", "Rome"))
    assert pickle.loads(pickle.dumps(first)).fingerprint == first.fingerprint != second.fingerprint


def test_names_that_cannot_be_taught_are_named(tokenizer):
    with (
        pytest.warns(DFDLWarning, match="under two tags: 'York'"),
        pytest.warns(DFDLWarning, match="spell them: 'Oslo'"),
    ):
        rules = word_list_rules({"place": ["York", "Oslo", "Rome"], "person": ["York"]}, tokenizer, TAGS)
    assert [rule.name for rule in rules] == ["B-place"]
    with pytest.raises(DFDLError, match="Did you mean 'place'"):
        word_list_rules({"places": ["York"]}, tokenizer, TAGS)
