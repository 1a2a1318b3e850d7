"""A tiny made-up sample for smoke runs. It says nothing of medicine."""

import numpy as np

from lightning_dfdl.tasks.medication.indications import Group, Indications
from lightning_dfdl.tasks.medication.visits import Visit

_PAIRS = {"250": "A10B", "272": "C10A", "401": "C09A", "493": "R03A", "530": "A02B", "599": "J01E"}


def made_up(seed: int, patients: int = 120) -> tuple[list[Visit], Indications]:
    """Return visits in which each diagnosis brings its own drug class, and the table that says so."""
    rng, visits = np.random.default_rng(seed), []
    for patient in range(patients):
        for year in range(2001, 2002 + rng.integers(3)):
            chosen = rng.choice(list(_PAIRS), rng.integers(1, 4), replace=False).tolist()
            diagnoses = tuple(f"{name}{min(rng.geometric(0.5), 9)}" for name in chosen)
            visits.append(Visit(str(patient), str(year), diagnoses, tuple(sorted(_PAIRS[name] for name in chosen))))
    return visits, {Group(name): {drug: 1.0} for name, drug in _PAIRS.items()}
