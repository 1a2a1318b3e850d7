"""Scoring a driver on unseen tracks, by the game's own rules: 1,000 frames, and no early stop."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import torch
from PIL import Image
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from lightning_dfdl import RuleAdherence, RuleSet
from lightning_dfdl._files import StrPath, replacing
from lightning_dfdl.tasks.progress import StepBar
from lightning_dfdl.tasks.racing.environment import ACTIONS, FRAMES_PER_ACTION, RacingEnv


def evaluate(driver: Any, tracks: Sequence[int], rules: RuleSet, *, stock_pixels: bool = False) -> dict[str, float]:
    """Drive each track once. ``driver.predict(states)`` returns actions, as a stable-baselines3 model does."""
    env = DummyVecEnv([partial(RacingEnv, [track], stock_pixels=stock_pixels) for track in tracks])
    if hasattr(driver, "attach"):
        driver.attach(env)
    actions, matches, endings = [], [], []

    def record(step: dict[str, Any], _: Any) -> None:
        actions.append(step["actions"][step["i"]])
        matches.append(rules.match(step["observations"][step["i"]]))
        if step["done"]:
            endings.append((step["info"]["frames_off_road"], step["info"]["frames"]))

    reward, spread = evaluate_policy(driver, env, len(tracks), callback=record, warn=False)
    adherence = RuleAdherence(rules, sync_on_compute=False)
    adherence.update(torch.eye(len(ACTIONS), dtype=torch.bool)[np.array(actions)], torch.tensor(matches))
    off_road, frames = np.sum(endings, axis=0)
    return {
        "reward": float(np.mean(reward)),
        "sd over tracks": float(np.mean(spread)),
        "adherence": float(adherence.compute()),
        "off road": float(off_road / frames),
    }


class LearningCurve(StepBar):
    """Shows the episodes' progress, and scores the agent every so many, or at those listed. The last is logged."""

    def __init__(self, name: str, score: Callable[[Any], dict[str, float]], every: int | Container[int] = 10) -> None:
        super().__init__(name)
        self._score = score
        self._due = range(0, 2**31, every) if isinstance(every, int) else every
        self.rows: list[dict[str, Any]] = []
        self._seen = 0

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._bar.update(self._task, total=pl_module.hparams["episodes"])

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *args: Any) -> None:
        done = pl_module.episodes_done
        last = trainer.strategy.broadcast(done >= pl_module.hparams["episodes"])
        if last or (done != self._seen and done in self._due and trainer.is_global_zero):
            scores = self._score(pl_module)
            played = {"training frames": pl_module.frames, "of them off road": pl_module.frames_off_road}
            self.rows.append({"variant": self._title, "episodes": done, **scores, **played})
            self._bar.update(self._task, description=f"{self._title}: reward {scores['reward']:.0f}")
            if last:
                pl_module.log_dict({"reward": scores["reward"], "dfdl/val_adherence": scores["adherence"]})
        self._seen = done
        self._bar.update(self._task, completed=done)


def record_lap(driver: Any, track: int, path: StrPath, max_actions: int | None = None) -> None:
    """Write a GIF of one episode in real time, in the game's own graphics."""
    env = RacingEnv([track])
    pictures: list[Image.Image] = []
    state, done = env.reset()[0], False
    while not done and len(pictures) != max_actions:
        state, _, terminated, truncated, _ = env.step(driver.predict(state)[0])
        pictures.append(Image.fromarray(env.simulator.picture()).resize((300, 200)).quantize(32))
        done = terminated or truncated
    with replacing(path) as scratch:
        pictures[0].save(scratch, save_all=True, append_images=pictures[1:], duration=20 * FRAMES_PER_ACTION, loop=0)
