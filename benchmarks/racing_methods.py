"""Trains one CarRacing agent by any of the methods that the benchmark compares."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L

from benchmarks import racing_peers as peers
from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.dqn import DQN
from lightning_dfdl.tasks.racing.environment import ACTIONS
from lightning_dfdl.tasks.racing.evaluation import LearningCurve, evaluate
from recipes.car_racing import (
    FIXED_WEIGHTS,
    LARGER_STEPS,
    LOSS_SCALE,
    TUNED,
    Guidance,
    action_logits,
    road_rules,
    shield_of,
)

SHIELDED = ("shield", "guarded", "guarded, no speed rules")
TARGETED = ("targets", "guarded", "guarded, no speed rules")


def rules_for(method: str) -> RuleSet:
    """Return the recipe's rules, in the form that a method uses."""
    rules = list(road_rules())
    if method in ("decay", "ra-wcr"):
        rules = [replace(rule, level="should", target=None) for rule in rules]
    if method == "guarded, no speed rules":
        rules = [rule for rule in rules if "bend" not in rule.name]
    return RuleSet(rules, labels=list(ACTIONS), outputs="logits")


def run(
    method: str,
    seed: int,
    at: Sequence[int],
    tracks: Sequence[int],
    learner: dict[str, Any] | None = None,
    *,
    controller_episodes: int = 12,
    imitation: float = 0.03,
    alpha: float = 0.03,
) -> peers.Rows:
    """Return the scores after each number of episodes in ``at``. Adherence is to all of the recipe's rules."""
    episodes, rules, score = max(at), rules_for(method), partial(evaluate, tracks=tracks, rules=road_rules())
    if learner is None:
        learner = LARGER_STEPS if method in (*SHIELDED, *TARGETED, "decay") else TUNED
    if method == "stable-baselines3":
        return peers.stable_baselines(episodes, seed, score, at, **learner)
    L.seed_everything(seed, verbose=False)
    agent: DQN
    if method == "ra":
        agent = peers.Augmented(episodes, seed, controller_episodes, **learner)
    elif method == "distillation":
        agent = peers.Student(episodes, seed, imitation, **learner).follow(rules)
    else:
        shield = shield_of(rules) if method in SHIELDED else None
        agent = DQN(episodes, seed, **learner, loss_scale=LOSS_SCALE if method in TARGETED else 1.0, shield=shield)

    def scores(agent: DQN) -> dict[str, float]:
        found, shield = score(agent), agent.shield
        if shield is not None and agent.episodes_done == 100:
            agent.shield = None
            found |= {f"unshielded {name}": value for name, value in score(agent).items()}
            agent.shield = shield
        return found

    curve, plugin = LearningCurve(method, scores, at), []
    if method in TARGETED:
        plugin = [DomainFaithfulCallback(rules, forward=action_logits)]
    elif method in ("decay", "ra-wcr"):
        plugin = [FIXED_WEIGHTS.get(method, Guidance(alpha=alpha)).callback(rules)]
    data = RuleAugmentDataModule(None, rules, inputs=0, target=1, seed=seed) if plugin else None
    options = recipe.trainer_options("cpu", 1)
    L.Trainer(max_epochs=-1, callbacks=[curve, *plugin], enable_progress_bar=False, **options).fit(
        agent, datamodule=data
    )
    if method == "guarded" and episodes > 100 and seed == 0:
        curve.rows[-1]["reward on stock pixels"] = score(agent, stock_pixels=True)["reward"]
    return curve.rows
