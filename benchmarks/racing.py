"""CarRacing on 10 unseen tracks: learning curves, reference drivers, long runs, and a check on the stock pixels."""

from functools import partial
from typing import Annotated, Any

import gymnasium
import lightning as L
import pandas as pd
import stable_baselines3
import typer
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.ledger import Ledger
from lightning_dfdl.reporting import plots
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.racing.controller import ControllerDriver, disturbed_runs
from lightning_dfdl.tasks.racing.dqn import DQN, PATIENCE, REWARD_SCALE, WARM_UP_ACTIONS
from lightning_dfdl.tasks.racing.environment import TEST_TRACKS, RacingEnv, training_tracks
from lightning_dfdl.tasks.racing.evaluation import evaluate
from lightning_dfdl.tasks.racing.road_rules import stay_on_track
from lightning_dfdl.tasks.recipe import spread
from recipes.car_racing import VARIANTS, learning_curve, train

TRACKS, CONTROLLER_EPISODES, GOOD = TEST_TRACKS[:10], 3, 700
Rows = list[dict[str, Any]]


def ours(variant: str, seed: int, episodes: int) -> Rows:
    L.seed_everything(seed, verbose=False)
    agent, excursions = DQN(episodes, seed), disturbed_runs(CONTROLLER_EPISODES, seed)
    curve = learning_curve(variant, excursions, TRACKS, every=10 if episodes <= 100 else 50)
    train(agent, VARIANTS[variant], excursions, curve, **recipe.trainer_options("cpu", 1))
    if episodes > 100 and VARIANTS[variant] is not None:
        on_pixels = evaluate(agent, TRACKS, stay_on_track(excursions.states), stock_pixels=True)
        curve.rows[-1]["reward on stock pixels"] = on_pixels["reward"]
    return curve.rows


def theirs(seed: int, episodes: int) -> Rows:
    """stable-baselines3's DQN on the same view, with our learner's settings wherever it has them."""
    rules, rows = stay_on_track(disturbed_runs(CONTROLLER_EPISODES, seed).states), []

    class Score(BaseCallback):
        done = 0

        def _on_step(self) -> bool:
            self.done += bool(self.locals["dones"][0])
            if self.locals["dones"][0] and self.done % 10 == 0:
                rows.append({"episodes": self.done, **evaluate(greedy, TRACKS, rules)})
            return self.done < episodes

    env = RacingEnv(training_tracks(seed, purpose=1), patience=PATIENCE)
    settings, steps = DQN(episodes).hparams, 334 * episodes
    greedy = stable_baselines3.DQN(
        "MlpPolicy",
        gymnasium.wrappers.TransformReward(env, lambda reward: REWARD_SCALE * float(reward)),
        learning_rate=settings["lr"],
        buffer_size=100_000,
        learning_starts=WARM_UP_ACTIONS,
        batch_size=settings["batch_size"],
        gamma=settings["gamma"],
        train_freq=settings["actions_per_step"],
        n_steps=3,
        tau=settings["target_rate"],
        target_update_interval=settings["actions_per_step"],
        exploration_fraction=1000 / steps,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
        device="cpu",
    )
    greedy.learn(steps, Score())
    return rows


def controller() -> Rows:
    return [
        {
            "episodes": 0,
            **evaluate(ControllerDriver(), TRACKS, stay_on_track(disturbed_runs(CONTROLLER_EPISODES, 0).states)),
        }
    ]


def summary(name: str, rows: pd.DataFrame) -> dict[str, Any]:
    last = rows[rows["episodes"] == rows["episodes"].max()]
    firsts = [own["episodes"][own["reward"] >= GOOD].min() for _, own in rows.groupby("seed")]
    mean = rows.groupby("episodes")["reward"].mean()
    return {
        "variant": name,
        "seeds": len(last),
        **{f"at {n}": spread(at["reward"], 0) for n in (10, 20, 50) if len(at := rows[rows["episodes"] == n])},
        "at the end": spread(last["reward"], 0),
        f"mean reaches {GOOD}": mean.index[mean >= GOOD].min(),
        "each seed reaches it": ", ".join("never" if pd.isna(first) else f"{first:.0f}" for first in firsts),
        "adherence": spread(last["adherence"], 2),
        "off road": spread(last["off road"], 2),
    }


def main(
    part: Annotated[str, typer.Argument(help="curves, extras, long, or report.")] = "curves", only: str = ""
) -> None:
    ledger = Ledger("racing")
    jobs = {
        "curves": [(name, seed, 100) for seed in range(5) for name in ("baseline", "steer-back", "ra-wcr")],
        "extras": [(name, seed, 100) for seed in range(3) for name in ("stable-baselines3", "steering-only", "never")],
        "long": [(name, 0, 750) for name in ("steer-back", "baseline")],
        "report": [],
    }[recipe.choose("PART", part, ["curves", "extras", "long", "report"])[0]]
    ledger.once(controller, variant="controller", seed=0, length=100)
    for name, seed, length in (job for job in jobs if only in ("", job[0])):
        job = partial(ours, name) if name in VARIANTS else theirs
        ledger.once(partial(job, seed, length), variant=name, seed=seed, length=length)
    frame = ledger.frame()
    for length, runs in frame.groupby("length"):
        print_table(
            pd.DataFrame(summary(name, rows) for name, rows in runs.groupby("variant", sort=False)),
            f"{length} episodes",
        )
    if "reward on stock pixels" in frame:
        print_table(frame[["variant", "reward", "reward on stock pixels"]].dropna())
    learners = frame.query("length == 100 and variant in ('baseline', 'steer-back', 'ra-wcr')")
    if len(learners):
        plots.save(plots.curves(learners, "episodes", "reward", "variant"), "runs/benchmarks/racing.png")


if __name__ == "__main__":
    recipe.run(main)
