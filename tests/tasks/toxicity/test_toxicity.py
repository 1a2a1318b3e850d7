from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.tasks.toxicity.comments import read_comments
from lightning_dfdl.tasks.toxicity.encoder import Classifier, load_tokenizer
from lightning_dfdl.tasks.toxicity.insertion import Insertion
from lightning_dfdl.tasks.toxicity.lexicon import Lexicon
from lightning_dfdl.tasks.toxicity.made_up import tiny_encoder
from lightning_dfdl.tasks.toxicity.scoring import auc
from tests.tasks.recipes import run_recipe

HEADER = "id,comment_text,toxic,severe_toxic,obscene,threat,insult,identity_hate\n"


def written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def test_comments_stay_text_and_those_left_out_are_counted():
    rows = '1,"two\nlines, ""quoted""",1,1,0,0,1,1\n2,NA,0,0,0,0,0,0\n3," ",0,0,0,0,0,0\n4,hm,-1,-1,-1,-1,-1,-1\n'
    written("train.csv", HEADER + rows)
    comments, left_out = read_comments(Path())
    assert comments == [('two\nlines, "quoted"', [1, 0, 0, 1, 1]), ("NA", [0] * 5)]
    assert left_out == {"empty": 1, "unscored": 1}


def test_a_folders_test_comments_are_not_its_training_ones():
    written("train.csv", HEADER + "1,trained on,1,0,0,0,0,0\n")
    with pytest.raises(DataError, match=r"test_labels\.csv"):
        read_comments(Path(), test=True)
    written("test.csv", "id,comment_text\n007,second\n0a1,first\n7,unscored\n")
    labels = "0a1,1,0,0,1,0,0\n007,0,0,0,0,0,0\n7,-1,-1,-1,-1,-1,-1\n"
    written("test_labels.csv", HEADER.replace("comment_text,", "") + labels)
    assert read_comments(Path(), test=True)[0] == [("first", [1, 0, 1, 0, 0]), ("second", [0] * 5)]


def test_an_encoder_that_was_stored_in_half_precision_trains_in_single(tmp_path):
    import transformers

    folder = tiny_encoder(tmp_path)
    transformers.AutoModel.from_pretrained(folder).half().save_pretrained(folder)
    assert {str(weight.dtype) for weight in Classifier(folder, 1, 0).parameters()} == {"torch.float32"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("comment_text,toxic,obscene,insult,hate\nhi,0,0,0,0\n", "no column 'threat'"),
        (HEADER + "1,hi,0,0,2,0,,0\n", r"(?s)2 problems.*E2 \(obscene\).*G2 \(insult\)"),
    ],
)
def test_a_bad_table_is_named_by_column_and_cell(text, message):
    with pytest.raises(DataError, match=message):
        read_comments(written("comments.csv", text))


def test_categories_tie_to_further_labels():
    lexicon = Lexicon.read(written("words.csv", "text,category_1,category_2\nBlorp,Rude,a=b\nzib,rude,\nvrax,,\n"))
    ties = lexicon.read_ties(["RUDE = insult", "a=b=hate"])
    assert lexicon.by_labels(ties) == {
        ("toxic", "insult", "hate"): ["blorp"],
        ("toxic", "insult"): ["zib"],
        ("toxic",): ["vrax"],
    }
    for tie, message in (("rudes=insult", "Did you mean 'rude'"), ("rude=insul", "'insult'"), ("rude", "CATEGORY=")):
        with pytest.raises(SetupError, match=message):
            lexicon.read_ties([tie])


def test_held_out_words_share_no_stem_with_the_listed_ones():
    terms = [stem + ending for stem in ("blor", "snar", "quon", "frel") for ending in ("p", "ping")]
    listed, held = Lexicon.read(written("words.txt", "\r\n".join([*terms, ""]))).split(0.25, 0)
    assert sorted([*listed.terms, *held]) == sorted(terms) and len(held) == 2 and held[0][:4] == held[1][:4]


def test_truncation_never_cuts_the_word_off():
    tokenizer, rng, places = load_tokenizer(tiny_encoder(Path("tiny"))), np.random.default_rng(0), set()
    insert = Insertion(["zib smeg"], tokenizer, 12)
    for text in ["the page " * 30, "the-page-" * 30, "see the-page-the-page-the talk " * 9, "see"] * 40:
        edited = insert(text, rng)
        assert edited.replace("zib smeg", "").split() == text.split()
        tokens = tokenizer.convert_ids_to_tokens(tokenizer(edited, truncation=True, max_length=12)["input_ids"])
        assert tokens[tokens.index("zib") + 1] == "smeg"
        places.add(tokens.index("zib"))
    assert places == set(range(1, 10))
    assert Insertion(["zib"], tokenizer, 12, into={"see"})("talk", rng) is None
    with pytest.raises(SetupError, match="--max-length"):
        Insertion(["zib " * 11], tokenizer, 12)


def test_a_listed_word_gets_one_token_and_other_words_keep_theirs():
    name = tiny_encoder(Path("tiny"))
    plain, whole = load_tokenizer(name), load_tokenizer(name, ["zib", "the-page", "see-talk"])
    assert len(whole) == len(plain) + 2 and len(whole.tokenize("see The-Page")) == 2
    assert whole.tokenize("the-pagethe") == plain.tokenize("the-pagethe")
    assert Classifier(name, len(whole), 0)(whole(["see the-page"], return_tensors="pt")).shape == (1, 5)


def test_auc_counts_pairs_and_needs_both_classes():
    assert auc(torch.tensor([0.1, 0.4, 0.35, 0.8]), torch.tensor([0.0, 0, 1, 1])) == 0.75
    assert np.isnan(auc(torch.tensor([0.1, 0.4]), torch.zeros(2)))


def test_a_quick_run_learns_listed_words_that_no_comment_has(monkeypatch):
    built, build = [], Classifier.__init__
    monkeypatch.setattr(Classifier, "__init__", lambda *arguments: built.append(1) or build(*arguments))
    metrics, shown = run_recipe("toxicity", "--quick", "--tie", "strong=obscene", "--variants", "baseline,cat,dfdl")
    baseline, _, guided = metrics["results"]
    assert "made-up" in shown and "tiny encoder" in shown
    assert baseline["flagged: listed word"] < 0.6 and guided["flagged: listed word"] > 0.9
    assert guided["flagged: clean"] < 0.1
    assert len(built) == 3  # the model that picks the harmless comments is the baseline


def test_the_recipe_says_where_data_is_published_and_which_model_is_missing():
    with pytest.raises(SetupError, match=r"(?s)kaggle\.com.*comment_text"):
        run_recipe("toxicity")
    Path("empty").mkdir()
    with pytest.raises(SetupError, match="Cannot load the model 'empty'"):
        load_tokenizer("empty")
