"""Teach a DQN to stay on the track in Gymnasium's CarRacing, beside the same DQN without the rules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import numpy as np
import pandas as pd
import typer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_dfdl import (
    DomainFaithfulCallback,
    Guard,
    Rule,
    RuleAugmentDataModule,
    RuleSet,
    audit,
    cluster_trainer,
    search,
)
from lightning_dfdl.reporting import plots
from lightning_dfdl.rules import AnyOf, Between, Matcher, Never, SetField
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.controller import disturbed_runs
from lightning_dfdl.tasks.racing.dqn import DQN, Replay
from lightning_dfdl.tasks.racing.environment import ACTIONS, SPEED, TEST_TRACKS, TUNING_TRACKS
from lightning_dfdl.tasks.racing.evaluation import LearningCurve, evaluate, record_lap
from lightning_dfdl.tasks.racing.road_rules import stay_on_track
from lightning_dfdl.tasks.racing.simulator import SPEED_UNIT
from lightning_dfdl.tasks.racing.views import AHEAD, RIGHT

VARIANTS = ("baseline", "guarded", "targets", "shield", "steer-back", "never", "steering-only", "ra-wcr")
# The baseline: the algorithm of stable-baselines3's DQN, with settings from the tuning tracks.
TUNED: dict[str, Any] = {
    "classic": True,
    "sensor_gain": 8.0,
    "layer_norm": True,
    "averaging": 0.003,
    "gamma": 0.98,
    "exploring_episodes": 2,
}
# The rules were tuned with the dueling double DQN. There, half as many steps of twice the size do as well, and faster.
LARGER_STEPS = TUNED | {
    "classic": False,
    "actions_per_step": 8,
    "batch_size": 128,
    "target_rate": 0.04,
    "averaging": 0.006,
}
LOSS_SCALE = 100.0  # brings the TD loss to about 1, where the rules' weights start


def patch(ahead: float, length: float, width: float) -> Any:
    """Return weights for the view's cells, which fall off around a spot ahead of the car and add up to 1."""
    weights = np.exp(-(((AHEAD - ahead) / length) ** 2) - (RIGHT / width) ** 2)
    return weights / weights.sum()


class Sees(Matcher):
    """The road in the view, summed with these weights, comes to over ``above``."""

    def __init__(self, weights: Any, above: float = 0.0) -> None:
        self.weights, self.above = weights, above

    def __call__(self, state: Any) -> bool:
        return bool(np.asarray(state)[: len(self.weights)] @ self.weights > self.above)

    def of_batch(self, columns: Any) -> Any:
        table = columns.table
        return table[:, : len(self.weights)] @ self.weights > self.above if isinstance(table, np.ndarray) else None


def road_rules() -> RuleSet:
    """What a driving teacher would say. The rules read the agent's own observation, and the labels are its actions."""

    def faster_than(speed: float) -> Between:
        return Between(low=speed / SPEED_UNIT, field=SPEED)

    def road_lies_to(side: str, by: float) -> Sees:
        return Sees(patch(ahead=12, length=6, width=10) * ((RIGHT if side == "right" else -RIGHT) - by))

    moving, bend = faster_than(15), ~Sees(patch(ahead=30, length=8, width=6), above=0.6)  # no action steers with gas
    other_speed = SetField(SPEED, choices=[speed / SPEED_UNIT for speed in range(5, 85, 5)])
    must = partial(Rule, counterfactual=other_speed, applies_to="matching", level="must", target=0.95)
    rules = [
        must("lift off before a bend", faster_than(45) & bend, Never("gas")),
        must("brake before a bend", faster_than(55) & bend, "brake"),
        must("keep rolling", ~faster_than(35), Never("brake")),
    ]
    for side in ("left", "right"):
        steer_or_brake = AnyOf(f"{side} 1", f"{side} 2", f"{side} 3", "brake")
        rules.append(must(f"follow the road {side}", moving & road_lies_to(side, by=1.5), steer_or_brake))
        rules.append(must(f"steer firmly {side}", moving & road_lies_to(side, by=3), Never(f"{side} 1")))
    return RuleSet(rules, labels=list(ACTIONS), outputs="logits")


def shield_of(rules: RuleSet) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function from Q-values and states to the best actions that break no must."""
    guard = Guard(rules)
    return lambda values, states: guard.apply(values, states).predictions


def action_logits(agent: DQN, batch: Any) -> Any:
    """The agent's step also plays the game, so it must not be replayed. A temperature turns Q-values into logits."""
    return agent(batch[0]) / 0.1


def main(
    episodes: Annotated[int, typer.Option(help="Training episodes for each variant.", min=1)] = 50,
    eval_episodes: Annotated[int, typer.Option(help="Unseen tracks to score on.", min=1, max=len(TEST_TRACKS))] = 10,
    variants: Annotated[str, typer.Option(help=f"Any of {', '.join(VARIANTS)}.", show_default="baseline,guarded")] = "",
    controller_episodes: Annotated[
        int | None, typer.Option(help="Episodes of the PID controller, for a fixed weight.", min=1, show_default="3")
    ] = None,
    search: recipe.Search = 0,
    out: recipe.Out = Path("runs/car_racing"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "cpu",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train a DQN with and without the rules of the road, and score both on unseen tracks."""
    fixed_only = bool(search or controller_episodes)  # these options belong to the variants with a fixed weight
    names = recipe.choose("--variants", variants or f"baseline,{'steer-back' if fixed_only else 'guarded'}", VARIANTS)
    if fixed_only and not FIXED_WEIGHTS.keys() & names:
        recipe.say(f"--search and --controller-episodes do nothing here. They are for {', '.join(FIXED_WEIGHTS)}.")
    options = {"max_epochs": -1, "enable_progress_bar": False, **recipe.trainer_options(accelerator, devices)}
    recipe.prepare(out)
    if quick:
        episodes, eval_episodes = min(episodes, 4), min(eval_episodes, 2)
    settings = {"seed": seed, "episodes": episodes, "tracks": eval_episodes}
    settings["controller_episodes"] = controller_episodes or 3

    # 1. The rules. The data is whatever the agent meets as it plays.
    rules = road_rules()
    score = partial(evaluate, tracks=TEST_TRACKS[:eval_episodes], rules=rules)

    rows, finals, agents = [], [], {}
    for name in names:
        callbacks: list[DomainFaithfulCallback] = []
        curve, data, frames = LearningCurve(name, score, every=2 if quick else 10), None, 0
        if name in FIXED_WEIGHTS:
            callbacks, data, frames = with_fixed_weight(FIXED_WEIGHTS[name], settings, search, out, options)

        # 2. An ordinary LightningModule. With the guard as its shield, it takes no action that breaks a must.
        L.seed_everything(seed, verbose=False)
        trained, shield = name in ("guarded", "targets"), shield_of(rules) if name in ("guarded", "shield") else None
        learner = LARGER_STEPS if trained or shield else TUNED
        agents[name] = DQN(episodes, seed, **learner, shield=shield, loss_scale=LOSS_SCALE if trained else 1.0)

        # 3. The plugin teaches the rules to the network itself. A sample is (state, action, ...).
        if trained:
            callbacks = [DomainFaithfulCallback(rules, forward=action_logits)]
            data = RuleAugmentDataModule(None, rules, inputs=0, target=1, seed=seed)
        cluster_trainer(callbacks=[curve, *callbacks], **options).fit(agents[name], datamodule=data)
        rows += curve.rows
        finals.append(curve.rows[-1] | {"controller frames": frames})
    first, last = agents[names[0]], agents[names[-1]]
    if last.global_rank != 0:
        return

    # 4. The audit of the first network and the last, without a shield, on states that the last one met.
    met: Any = [sample[:2] for sample in islice(Replay(last.replay, chunk=2000), 2000)]
    before, after = (audit(one, DataLoader(met, 256), rules, forward=action_logits) for one in (first, last))
    title = f"CarRacing-v3 on {eval_episodes} unseen tracks{', quick run' * quick}"
    after.to_html(out / "report.html", before=None if first is last else before, title="The rules of the road")
    plots.save(plots.curves(pd.DataFrame(rows), "episodes", "reward", "variant"), out / "learning_curve.png")
    pd.DataFrame(rows).to_csv(out / "rewards.csv", index=False)
    record_lap(last, TEST_TRACKS[0], out / "lap.gif", max_actions=40 if quick else None)
    recipe.finish(out, title, pd.DataFrame(finals), settings)


@dataclass(frozen=True)
class Guidance:
    """The paper's way: one hand-set weight, and counterfactuals from a PID controller that is pushed off the road."""

    on: Any = "both"
    alpha: float = 0.03  # small, since the TD loss is: about a hundredth of the rule terms
    beta: float = 0.0
    form: Any = "steer back"
    speed_limit: float | None = 62.0
    half_life: float = 8000  # in steps: a rule that helps a beginner would cap an expert

    def fading(self, step: int) -> float:
        return float(0.5 ** (step / self.half_life))

    def callback(self, rules: RuleSet) -> DomainFaithfulCallback:
        return DomainFaithfulCallback(
            rules, lambda step: self.alpha * self.fading(step), self.beta, on=self.on, forward=action_logits
        )


FIXED_WEIGHTS = {
    "steer-back": Guidance(),
    "never": Guidance(form="never"),
    "steering-only": Guidance(speed_limit=None),
    "ra-wcr": Guidance(on="head", alpha=0.2, beta=0.5, half_life=float("inf")),
}


def with_fixed_weight(
    guidance: Guidance, settings: dict[str, int], trials: int, out: Path, options: dict[str, Any]
) -> tuple[list[DomainFaithfulCallback], RuleAugmentDataModule, int]:
    """Return the plugin's two parts, and how many frames the controller drove for them."""
    seed, episodes = settings["seed"], settings["episodes"]
    excursions = disturbed_runs(settings["controller_episodes"], seed)
    rules = stay_on_track(excursions.states, guidance.form, guidance.speed_limit)
    data = partial(RuleAugmentDataModule, None, rules, inputs=0, target=1, seed=seed)
    if trials:
        score = partial(evaluate, tracks=TUNING_TRACKS[: settings["tracks"]], rules=rules)
        guess = {"alpha": guidance.alpha, "beta": guidance.beta, "on": guidance.on, "forward": action_logits}
        best = search(
            partial(DQN, episodes, seed, **TUNED),
            data(),
            rules,
            monitor="reward",
            n_trials=trials,
            trainer_kwargs=options | {"callbacks": [LearningCurve("searching", score, every=episodes)]},
            callback_kwargs=guess,
            max_alpha=0.3,
            schedule=guidance.fading,
            seeds=[seed],
            directory=out / "search",
            drop_rules=False,
        )
        print(best)
        guidance = replace(guidance, alpha=best.alpha, beta=best.beta)
    return [guidance.callback(rules)], data(), excursions.frames


if __name__ == "__main__":
    recipe.run(main)
