"""Teach a DQN to stay on the track in Gymnasium's CarRacing, beside the same DQN without the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import pandas as pd
import typer

from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, search
from lightning_dfdl._launching import cluster_trainer
from lightning_dfdl.reporting import plots
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.controller import Excursions, disturbed_runs
from lightning_dfdl.tasks.racing.dqn import DQN
from lightning_dfdl.tasks.racing.environment import TEST_TRACKS, TUNING_TRACKS
from lightning_dfdl.tasks.racing.evaluation import LearningCurve, evaluate, record_lap
from lightning_dfdl.tasks.racing.road_rules import stay_on_track


@dataclass(frozen=True)
class Guidance:
    """How the rules take part in training."""

    on: Any = "both"
    alpha: float = 0.03  # small, since the TD loss is: about a hundredth of the rule terms
    beta: float = 0.0
    form: Any = "steer back"
    speed_limit: float | None = 62.0
    half_life: float = 8000  # in steps: a rule that helps a beginner would cap an expert

    def fading(self, step: int) -> float:
        return float(0.5 ** (step / self.half_life))


VARIANTS = {
    "baseline": None,
    "steer-back": Guidance(),
    "never": Guidance(form="never"),
    "steering-only": Guidance(speed_limit=None),
    "ra-wcr": Guidance(on="head", alpha=0.2, beta=0.5, half_life=float("inf")),
}


def action_logits(agent: DQN, batch: Any) -> Any:
    """The agent's step also plays the game, so it must not be replayed. A temperature turns Q-values into logits."""
    return agent(batch[0]) / 0.1


def with_rules(guidance: Guidance, excursions: Excursions, seed: int) -> tuple[Any, RuleAugmentDataModule]:
    """Return the rules, and a data module around the agent's own loader of (state, action, ...) samples."""
    rules = stay_on_track(excursions.states, guidance.form, guidance.speed_limit)
    return rules, RuleAugmentDataModule(None, rules, inputs=0, target=1, seed=seed)


def learning_curve(name: str, excursions: Excursions, tracks: Sequence[int], every: int = 10) -> LearningCurve:
    """Every variant's adherence is measured against the same rules."""
    return LearningCurve(name, partial(evaluate, tracks=tracks, rules=stay_on_track(excursions.states)), every)


def train(agent: DQN, guidance: Guidance | None, excursions: Excursions, curve: LearningCurve, **options: Any) -> None:
    """Train the agent. The rules come in through the callback and the data module alone."""
    callbacks: list[L.Callback] = [curve]
    data = None
    if guidance is not None:
        rules, data = with_rules(guidance, excursions, agent.hparams["seed"])
        callbacks.append(
            DomainFaithfulCallback(
                rules,
                lambda step: guidance.alpha * guidance.fading(step),
                guidance.beta,
                on=guidance.on,
                forward=action_logits,
            )
        )
    cluster_trainer(max_epochs=-1, callbacks=callbacks, enable_progress_bar=False, **options).fit(
        agent, datamodule=data
    )


def searched(
    guidance: Guidance,
    excursions: Excursions,
    make_agent: Any,
    curve: LearningCurve,
    trials: int,
    seed: int,
    out: Path,
    **options: Any,
) -> Guidance:
    """Return the guidance with the alpha and beta that drive best on the tuning tracks."""
    rules, data = with_rules(guidance, excursions, seed)
    best = search(
        make_agent,
        data,
        rules,
        monitor="reward",
        n_trials=trials,
        trainer_kwargs={"max_epochs": -1, "callbacks": [curve], **options},
        callback_kwargs={"alpha": guidance.alpha, "beta": guidance.beta, "on": guidance.on, "forward": action_logits},
        max_alpha=0.3,
        schedule=guidance.fading,
        seeds=[seed],
        directory=out / "search",
        drop_rules=False,
    )
    print(best)
    return replace(guidance, alpha=best.alpha, beta=best.beta)


def main(
    episodes: Annotated[int, typer.Option(help="Training episodes for each variant.", min=1)] = 50,
    eval_episodes: Annotated[int, typer.Option(help="Unseen tracks to score on.", min=1, max=len(TEST_TRACKS))] = 10,
    variants: Annotated[str, typer.Option(help=f"Any of {', '.join(VARIANTS)}.")] = "baseline,steer-back",
    controller_episodes: Annotated[int, typer.Option(help="Episodes of the disturbed PID controller.", min=1)] = 3,
    search: recipe.Search = 0,
    out: recipe.Out = Path("runs/car_racing"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "cpu",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train a DQN with and without the stay-on-track rules, and score both on unseen tracks."""
    names, options = recipe.choose("--variants", variants, VARIANTS), recipe.trainer_options(accelerator, devices)
    recipe.prepare(out)
    if quick:
        episodes, eval_episodes = min(episodes, 4), min(eval_episodes, 2)
    excursions = disturbed_runs(controller_episodes, seed)
    rows, finals, agents = [], [], {}
    for name in names:
        guidance = VARIANTS[name]
        if search and guidance is not None:
            curve = learning_curve(f"searching {name}", excursions, TUNING_TRACKS[:eval_episodes], every=episodes)
            guidance = searched(guidance, excursions, partial(DQN, episodes, seed), curve, search, seed, out, **options)
        L.seed_everything(seed, verbose=False)
        agents[name], curve = (
            DQN(episodes, seed),
            learning_curve(name, excursions, TEST_TRACKS[:eval_episodes], every=2 if quick else 10),
        )
        train(agents[name], guidance, excursions, curve, **options)
        rows += curve.rows
        finals.append(curve.rows[-1] | {"controller frames": excursions.frames if guidance else 0})
    if agents[names[-1]].global_rank == 0:
        plots.save(plots.curves(pd.DataFrame(rows), "episodes", "reward", "variant"), out / "learning_curve.png")
        pd.DataFrame(rows).to_csv(out / "rewards.csv", index=False)
        record_lap(agents[names[-1]], TEST_TRACKS[0], out / "lap.gif", max_actions=40 if quick else None)
        settings = {
            "seed": seed,
            "episodes": episodes,
            "tracks": eval_episodes,
            "controller_episodes": controller_episodes,
        }
        recipe.finish(
            out, f"CarRacing-v3 on {eval_episodes} unseen tracks{', quick run' * quick}", pd.DataFrame(finals), settings
        )


if __name__ == "__main__":
    recipe.run(main)
