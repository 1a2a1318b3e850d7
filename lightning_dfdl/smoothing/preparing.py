"""What is found out about a model before its first vote counts."""

from collections.abc import Sequence
from contextlib import suppress

from lightning_dfdl.smoothing import independence
from lightning_dfdl.smoothing.noise import Copies
from lightning_dfdl.smoothing.precision import Precision, is_coarse
from lightning_dfdl.smoothing.voting import Voter

_FAR = (1.0, 30.0, -30.0, 1000.0, -1000.0)  # distances at which a logit should leave [0, 1]
_SHARE = 0.03  # of a run's forward passes, the most that a closer look at a random model may take


def examine(voter: Voter, examples: Sequence[Copies], passes: int) -> bool:
    """Learn how to read the model, and refuse it unless its rows are independent.

    Args:
        voter: The model, whose batch size halves if memory runs out.
        examples: The copies of a few examples.
        passes: About how many forward passes the run will take.

    Returns:
        Whether its scores depend on the width of a padded input.
    """

    def work() -> bool:
        size, first = min(2, voter.batch_size), examples[0]
        with voter.running(), voter.randomness.seeded(0):
            far = (first.strangers(size, distance) for distance in _FAR)
            voter.reader.settle(voter.forward, first.sample(size), far)
        for copies in examples:
            independence.check_independence(voter, copies, spare=int(_SHARE * passes) if copies is first else 0)
        return any(independence.depends_on_width(voter, copies) for copies in examples)

    return voter.fitting(work)


def in_own_precision(voter: Voter, copies: Copies) -> Voter | None:
    """Return the model as it runs with no autocast and no conversion, if the voter's precision is coarser than that."""
    if is_coarse(voter.precision):
        own = Voter(voter.model, voter.device, Precision.own(voter.device), voter.reader, voter.batch_size)
        if not is_coarse(own.precision):
            with suppress(RuntimeError):  # a model that mixes dtypes runs only under autocast
                own.seeded_logits(copies.sample(min(2, voter.batch_size)))
                return own
    return None
