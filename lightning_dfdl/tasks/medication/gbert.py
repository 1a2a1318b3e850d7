"""G-BERT (Shang et al., 2019): the visit encoder, its pre-training, and the recommender."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_dfdl._launching import cluster_trainer
from lightning_dfdl.errors import SetupError
from lightning_dfdl.tasks.medication import codes
from lightning_dfdl.tasks.medication.ontology import ABSENT, HEADS, Ontology, OntologyEmbedding
from lightning_dfdl.tasks.medication.visits import Record, Visit
from lightning_dfdl.tasks.progress import StepBar
from lightning_dfdl.tasks.variants import Batch
from lightning_dfdl.tasks.variants.learner import loader

KINDS, MASKED = ("diagnoses", "drugs"), 0.15


@dataclass(frozen=True)
class Vocabulary:
    """The diagnoses and the drug classes. G-BERT reads age and sex only if ``personal``, for rules that need them."""

    diagnoses: Ontology
    drugs: Ontology
    personal: bool

    @classmethod
    def of(cls, diagnoses: Sequence[str], labels: Sequence[str], *, personal: bool = False) -> "Vocabulary":
        """Build both hierarchies."""
        return cls(Ontology(diagnoses, codes.icd9_path), Ontology(labels, codes.atc_path), personal)

    def encode(self, records: list[Record]) -> Batch:
        """Return a batch. Its earlier visits are one flat list, and ``history`` averages each row's own."""
        past = [(row, *visit) for row, record in enumerate(records) for visit in record["history"]]
        rows, diagnoses, drugs = zip(*past, strict=True) if past else ((), (), ())
        owned = (torch.arange(len(records))[:, None] == torch.tensor(rows, dtype=torch.int64)).float()
        people = [[row["age"] / 50 - 1, row["sex"] == "F", row["sex"] == "M"] for row in records]
        return {
            "person": torch.tensor(people, dtype=torch.float32).nan_to_num(),
            "diagnoses": self.diagnoses.encode([record["diagnoses"] for record in records]),
            "past_diagnoses": self.diagnoses.encode(diagnoses),
            "past_drugs": self.drugs.encode(drugs),
            "history": owned / owned.sum(dim=1, keepdim=True).clamp(min=1),
        }


class VisitEncoder(nn.Module):
    """CLS and a set of codes, through a two-block transformer without positions that both kinds of code share."""

    def __init__(self, vocabulary: Vocabulary, width: int, dropout: float) -> None:
        if width % HEADS:
            raise SetupError(f"The width is {width}, and {HEADS} heads share it. Give a multiple of {HEADS}.")
        super().__init__()
        self.vocabulary, self.width, self.dropout = vocabulary, width, dropout
        self.embed = nn.ModuleDict({kind: OntologyEmbedding(getattr(vocabulary, kind), width) for kind in KINDS})
        self.cls, self.mask = (nn.Parameter(0.02 * torch.randn(width)) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, width, dropout, "gelu", batch_first=True) for _ in range(2)
        )

    def forward(self, kind: str, paths: Tensor, masked: float = 0.0) -> Tensor:
        tokens = self.embed[kind](paths)
        if masked:
            tokens = torch.where(torch.rand_like(tokens[..., :1]) < masked, self.mask, tokens)
        states: Tensor = self.norm(torch.cat([self.cls.expand(len(paths), 1, -1), tokens], dim=1))
        for block in self.blocks:
            states = block(states, src_key_padding_mask=F.pad(paths[..., 0] == ABSENT, (1, 0)))
        return states[:, 0]


class Pretraining(L.LightningModule):
    """With 15% of the codes masked, each CLS vector of a single visit predicts both of its sets of codes."""

    def __init__(self, encoder: VisitEncoder, lr: float) -> None:
        super().__init__()
        self.encoder, self.lr = encoder, lr
        sizes = {kind: len(getattr(encoder.vocabulary, kind).nodes) + 1 for kind in KINDS}
        self.heads = nn.ModuleDict({f"{a} {b}": _head(encoder.width, sizes[b], 0.0) for a in KINDS for b in KINDS})

    def collate(self, visits: list[Visit]) -> Batch:
        """Return both kinds of code."""
        vocabulary = self.encoder.vocabulary
        return {kind: getattr(vocabulary, kind).encode([getattr(visit, kind) for visit in visits]) for kind in KINDS}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = []
        for source in KINDS:
            vectors = self.encoder(source, batch[source], MASKED)
            for kind in KINDS:
                logits = self.heads[f"{source} {kind}"](vectors)
                present = torch.zeros_like(logits).scatter(1, batch[kind][..., 0], 1.0)
                losses.append(F.binary_cross_entropy_with_logits(logits[:, 1:], present[:, 1:]))
        return torch.stack(losses).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def pretrain(
    encoder: VisitEncoder, visits: Sequence[Visit], steps: int, batch_size: int, lr: float, **options: Any
) -> None:
    """Pre-train an encoder in place, on training visits only."""
    module = Pretraining(encoder, lr)
    data = loader(visits, batch_size, module.collate, shuffle=True)
    schedule = {"max_steps": steps, "max_epochs": -1, "enable_progress_bar": False}
    cluster_trainer(callbacks=[StepBar("pre-training")], **schedule | options).fit(module, data)


def _head(inputs: int, outputs: int, dropout: float) -> nn.Sequential:
    last = nn.Linear(2 * inputs, outputs)
    nn.init.constant_(last.bias, -4.0)  # nearly every code is absent, which would otherwise take many steps to learn
    return nn.Sequential(nn.Linear(inputs, 2 * inputs), nn.GELU(), nn.Dropout(dropout), last)


class GBert(nn.Module):
    """Predicts drugs from the means of the earlier diagnosis and drug vectors, and the present diagnosis vector."""

    def __init__(self, pretrained: VisitEncoder, hints: int) -> None:
        super().__init__()
        self.encoder, width = copy.deepcopy(pretrained), pretrained.width
        self.hints = nn.Linear(hints, width, bias=False) if hints else None
        self.person = nn.Linear(3, width, bias=False) if pretrained.vocabulary.personal else None
        self.head = _head(3 * width, len(pretrained.vocabulary.drugs.codes), pretrained.dropout)

    def forward(self, batch: Batch) -> Tensor:
        present, history = self.encoder("diagnoses", batch["diagnoses"]), batch["history"]
        if self.hints is not None:
            present = present + self.hints(batch["hints"])
        if self.person is not None:
            present = present + self.person(batch["person"])
        if history.shape[1]:
            means = [history @ self.encoder(kind, batch[f"past_{kind}"]) for kind in KINDS]
        else:
            means = [torch.zeros_like(present)] * 2
        logits: Tensor = self.head(torch.cat([*means, present], dim=1))
        return logits
