"""The example for Hugging Face's Trainer teaches a token that no training row holds."""

import runpy
from pathlib import Path

import pytest
import torch

from lightning_dfdl import Rule, RuleLoss, RuleSet

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
EXAMPLE = Path(__file__).parents[2] / "examples" / "hugging_face_trainer.py"


def with_the_token(row, rng):
    row["input_ids"][-1] = 9
    return row


def test_the_trainer_learns_the_task_and_the_rule():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=10, **sizes))
    ids = torch.randint(1, 5, (128, 3))
    rows = [{"input_ids": own, "labels": int(own[0] > 2)} for own in ids]
    rules = RuleSet([Rule("nine", lambda row: 9 in row["input_ids"], "spam", with_the_token)], ["ham", "spam"])
    options = {"learning_rate": 0.01, "per_device_train_batch_size": 16, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments("out", max_steps=80, disable_tqdm=True, report_to="none", **options)
    trainer = runpy.run_path(str(EXAMPLE))["RuleTrainer"](model, args, train_dataset=rows, rule_loss=RuleLoss(rules))
    trainer.train()
    assert trainer.rule_loss.updates == trainer.rule_loss.steps == 80
    assert trainer.predict(rows).predictions.argmax(axis=1).tolist() == [row["labels"] for row in rows]
    assert model.eval()(ids.index_fill(1, torch.tensor(2), 9)).logits.argmax(dim=1).all()
