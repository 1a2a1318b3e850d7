"""The reasoner's speed on AwA2's 3,836 clauses: ``python -m benchmarks.reasoner_speed``."""

import time
from pathlib import Path

import torch

from benchmarks.data import DATA
from benchmarks.side_by_side import compare
from lightning_dfdl.card import CARDReasoner, ConfidenceModel, PseudoDataModule
from lightning_dfdl.card.dense import DenseForm
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.animals.knowledge import FULL, PARENTS, Knowledge
from lightning_dfdl.tasks.certified_runs import fit

BATCH, CALLS = 2048, 200


def main(data: Path = DATA, repeats: int = 5, out: Path = Path("runs/reasoner_speed")) -> None:
    """Time the folded form against Theorem 1's dense form, and the paper's whole pseudo-training."""
    knowledge = Knowledge.read(data / "awa2")
    clauses = knowledge.clause_sets()[FULL]
    reasoner, dense = CARDReasoner(clauses), DenseForm(*(matrix.float() for matrix in clauses.to_matrices()))
    s = torch.rand(BATCH, len(clauses.predicates))

    def folded() -> float:
        began = time.perf_counter()
        for _ in range(CALLS):
            reasoner(s)
        return (time.perf_counter() - began) / CALLS * 1000

    def unfolded() -> float:
        began = time.perf_counter()
        dense.penalties(s)
        return (time.perf_counter() - began) * 1000

    with torch.no_grad():
        torch.testing.assert_close(reasoner(s).softmax(dim=1), (-dense.penalties(s)).softmax(dim=1), atol=1e-3, rtol=0)
        compare({"folded": folded, "dense": unfolded}, repeats, out / "forward.csv", f"1,000 batches of {BATCH}")

    def pseudo_training() -> None:
        accuracy = {name: 0.7 + 0.25 * index / len(clauses.predicates) for index, name in enumerate(clauses.predicates)}
        model = ConfidenceModel.from_accuracy(clauses.predicates, accuracy, groups=[clauses.predicates[: len(PARENTS)]])
        rows = PseudoDataModule(clauses, model, truth=(knowledge.truth(clauses.predicates), knowledge.parents))
        fit(CARDReasoner(clauses), rows, max_epochs=10, enable_progress_bar=False, **recipe.trainer_options("cpu", 1))

    title = f"10,000 rows a class, 10 epochs, {torch.get_num_threads()} threads"
    compare({"pseudo-training": pseudo_training}, min(repeats, 3), out / "training.csv", title)


if __name__ == "__main__":
    recipe.run(main)
