"""What the guided CarRacing agent is compared with: another library's DQN, the paper's baselines, and no learning."""

import copy
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import polyak_update
from torch import Tensor

from lightning_dfdl import Guard, RuleSet
from lightning_dfdl.rules import Always
from lightning_dfdl.rules.columns import Columns
from lightning_dfdl.tasks.racing.controller import Controller, disturbed_steps
from lightning_dfdl.tasks.racing.dqn import DQN, PATIENCE, REWARD_SCALE, WARM_UP_ACTIONS, activation, gains
from lightning_dfdl.tasks.racing.environment import ACTIONS, RacingEnv, training_tracks
from lightning_dfdl.tasks.racing.simulator import Simulator
from lightning_dfdl.tasks.variants.distillation import STRENGTH
from recipes.car_racing import action_logits

Rows = list[dict[str, Any]]


class Driver:
    """A function from states to actions, in the form that ``evaluate`` takes."""

    def __init__(self, act: Callable[[Any], Any]) -> None:
        self._act = act

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[Any, None]:
        return self._act(observation), None


class ControllerDriver:
    """The undisturbed controller, in the form that ``evaluate`` takes."""

    def attach(self, env: Any) -> None:
        """Take the simulators of a vector environment, since the controller does not read observations."""
        self._simulators: list[Simulator] = env.get_attr("simulator")
        self._controllers: dict[int, Controller] = {}

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[Any, None]:
        """Return an action for each simulator."""
        for number, simulator in enumerate(self._simulators):
            if simulator.frames == 0:
                self._controllers[number] = Controller(simulator)
        return np.array([controller.act() for controller in self._controllers.values()]), None


def stable_baselines(
    episodes: int, seed: int, score: Callable[[Any], dict[str, float]], at: Container[int], **learner: Any
) -> Rows:
    """Train stable-baselines3's DQN on the same view. It takes the settings of ours, the norm and the averaging too."""
    settings, rows = DQN(episodes, **learner).hparams, Rows()
    scale, steps = gains(settings["sensor_gain"]), 334 * episodes
    env: Any = RacingEnv(training_tracks(seed, purpose=1), patience=PATIENCE)
    env = gymnasium.wrappers.TransformObservation(env, lambda state: state * scale, None)
    model = stable_baselines3.DQN(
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
        policy_kwargs={"net_arch": [128, 128], "activation_fn": partial(activation, settings["layer_norm"])},
        seed=seed,
        device="cpu",
    )
    driving = copy.deepcopy(model.q_net) if settings["averaging"] else model.q_net
    driver = Driver(lambda states: driving.predict(states * scale, deterministic=True)[0])

    class Score(BaseCallback):
        done = frames = off_road = 0

        def _on_step(self) -> bool:
            if settings["averaging"] and self.n_calls % settings["actions_per_step"] == 0:
                polyak_update(model.q_net.parameters(), driving.parameters(), settings["averaging"])
            if self.locals["dones"][0]:
                info, self.done = self.locals["infos"][0], self.done + 1
                self.frames, self.off_road = self.frames + info["frames"], self.off_road + info["frames_off_road"]
                if self.done in at:
                    played = {"training frames": self.frames, "of them off road": self.off_road}
                    rows.append({"episodes": self.done, **score(driver), **played})
            return self.done < episodes

    model.learn(steps, Score())
    return rows


class Augmented(DQN):
    """RA: the disturbed controller's runs, off the road and back, join the replay buffer before training."""

    def __init__(self, episodes: int, seed: int, controller_episodes: int, **learner: Any) -> None:
        super().__init__(episodes, seed, **learner)
        self._steps = disturbed_steps(controller_episodes, seed)

    def play(self, actions: int) -> None:
        for state, action, (later, reward, terminated, truncated, _) in self._steps:  # empty after the first call
            ended, infos = np.array([terminated or truncated]), [{"TimeLimit.truncated": not terminated and truncated}]
            self.replay.add(state, later, np.array([action]), np.array([reward * REWARD_SCALE]), ended, infos)
        super().play(actions)


def forbidden_by(rules: RuleSet) -> Any:
    """Return (rules, actions) truth values: an action is forbidden if a guard of that rule alone would change it."""
    alone = (RuleSet([replace(rule, when=Always())], labels=list(ACTIONS), outputs="logits") for rule in rules)
    return np.array([Guard(own).apply(np.eye(len(ACTIONS))).predictions != np.arange(len(ACTIONS)) for own in alone])


class Student(DQN):
    """Logic distillation (Hu et al., 2016): the policy imitates itself, projected onto the rules."""

    def __init__(self, episodes: int, seed: int, imitation: float, **learner: Any) -> None:
        super().__init__(episodes, seed, **learner)
        self._imitation = imitation

    def follow(self, rules: RuleSet) -> "Student":
        self._conditions: list[Any] = [rule.when for rule in rules]
        self._forbidden = forbidden_by(rules).astype(np.float32)
        return self

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        task, logits = super().training_step(batch, batch_idx), action_logits(self, batch)
        matches = np.stack([when.of_batch(Columns(batch[0].numpy())) for when in self._conditions], axis=1)
        teacher = (logits.detach() - STRENGTH * torch.from_numpy(matches @ self._forbidden)).softmax(dim=1)
        return (1 - self._imitation) * task + self._imitation * torch.nn.functional.cross_entropy(logits, teacher)


def unlearned(rules: RuleSet, seed: int | None) -> Driver:
    """Return a driver that only has the shield: random with a seed, and otherwise as fast and straight as it may."""
    guard, rng = Guard(rules), np.random.default_rng(seed)
    liking = np.array(
        [{"gas": 4, "coast": 3, "left 2": 2, "right 2": 2, "brake": 1}.get(name, 0.0) for name in ACTIONS]
    )

    def act(states: Any) -> Any:
        shape = (len(states), len(ACTIONS))
        return guard.apply(np.broadcast_to(liking, shape) if seed is None else rng.random(shape), states).predictions

    return Driver(act)
