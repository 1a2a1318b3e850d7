"""A DQN with n-step returns, by default dueling and double, as a plain LightningModule. It knows nothing of rules."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_dfdl.tasks.racing.environment import ACTIONS, GAS, OBSERVATION_SIZE, RacingEnv, training_tracks
from lightning_dfdl.tasks.racing.views import SIZE

REWARD_SCALE = 0.1
PATIENCE = 40
WARM_UP_ACTIONS = 500


class Replay(IterableDataset[Any]):
    """An endless stream of (state, action, return, later state, discount), drawn from a replay buffer."""

    def __init__(self, buffer: NStepReplayBuffer, chunk: int) -> None:
        self.buffer, self.chunk = buffer, chunk

    def __iter__(self) -> Iterator[Any]:
        while True:
            drawn: Any = self.buffer.sample(self.chunk)
            yield from zip(
                drawn.observations.numpy(),
                drawn.actions.flatten().tolist(),
                drawn.rewards.flatten().numpy(),
                drawn.next_observations.numpy(),
                (drawn.discounts * (1 - drawn.dones)).flatten().float().numpy(),
                strict=True,
            )


def _collate(samples: list[Any]) -> list[Tensor]:
    return [torch.from_numpy(np.array(column)) for column in zip(*samples, strict=True)]


def gains(sensor_gain: float) -> Any:
    """Return what an observation is multiplied by."""
    return np.where(np.arange(OBSERVATION_SIZE) < SIZE * SIZE, 1, sensor_gain).astype(np.float32)


def activation(layer_norm: bool) -> nn.Module:
    """Return what follows a hidden layer."""
    return nn.Sequential(nn.LayerNorm(128), nn.ReLU()) if layer_norm else nn.ReLU()


class Dueling(nn.Module):
    """Q-values as a state's value plus each action's advantage, since three frames of one action change little."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value, self.advantage = nn.Linear(width, 1), nn.Linear(width, len(ACTIONS))

    def forward(self, features: Tensor) -> Tensor:
        advantage = self.advantage(features)
        values: Tensor = self.value(features) + advantage - advantage.mean(dim=-1, keepdim=True)
        return values


class DQN(L.LightningModule):
    """Each training step plays a few actions, then learns from one replayed batch. It stops after ``episodes``.

    Args:
        classic: Neither dueling nor double, and exploring all actions alike.
        sensor_gain: Scales the 8 sensors, which the view's 256 cells otherwise drown.
        layer_norm: Normalise each hidden layer.
        averaging: Drive with a running mean of the weights that moves at this rate, and not with the target network.
        loss_scale: Multiplies the TD loss, which is about 0.01. Adam does not mind, but a rule's weight starts at 1.
        shield: From scores and states to actions, in place of the highest score. It decides while the agent explores,
            while it drives, and where it values a later state, so it never counts on an action that it cannot take.
    """

    def __init__(
        self,
        episodes: int,
        seed: int = 0,
        lr: float = 1e-3,
        gamma: float = 0.97,
        exploring_episodes: int = 5,
        actions_per_step: int = 4,
        batch_size: int = 64,
        target_rate: float = 0.02,
        lr_halving_episodes: float = 100,
        stall_is_final: bool = False,
        *,
        classic: bool = False,
        sensor_gain: float = 1.0,
        layer_norm: bool = False,
        averaging: float | None = None,
        loss_scale: float = 1.0,
        shield: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="shield")
        self.q = nn.Sequential(
            nn.Linear(OBSERVATION_SIZE, 128),
            activation(layer_norm),
            nn.Linear(128, 128),
            activation(layer_norm),
            nn.Linear(128, len(ACTIONS)) if classic else Dueling(128),
        )
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.average = None if averaging is None else copy.deepcopy(self.target)
        self.gains: Tensor
        self.register_buffer("gains", torch.from_numpy(gains(sensor_gain)), persistent=False)
        self.shield = shield
        self.episodes_done = self.frames = self.frames_off_road = 0

    def forward(self, states: Tensor) -> Tensor:
        values: Tensor = self.q(states * self.gains)
        return values

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[Any, None]:
        """Return the greedy actions, as a stable-baselines3 model does. A slower network drives more steadily."""
        return self._greedy(self.average or self.target, observation), None

    def choose(self, scores: Tensor, states: Tensor) -> Tensor:
        """Return an action for each state."""
        return scores.argmax(dim=-1) if self.shield is None else self.shield(scores, states)

    @torch.no_grad()
    def _greedy(self, network: nn.Module, observation: Any) -> Any:
        states = torch.as_tensor(observation, device=self.device).reshape(-1, OBSERVATION_SIZE)
        return self.choose(network(states * self.gains), states).cpu().numpy().reshape(np.shape(observation)[:-1])

    def _explore(self) -> Any:
        """Favour the throttle, unless ``classic``. If the shield refuses, it takes another action at random."""
        gas = not self.hparams["classic"] and self.rng.random() < 0.3
        action = np.array([GAS if gas else self.rng.integers(len(ACTIONS))])
        if self.shield is None:
            return action
        scores = self.rng.random((1, len(ACTIONS))) + (np.arange(len(ACTIONS)) == action)
        return self.shield(torch.from_numpy(scores), torch.from_numpy(self.state)).numpy()

    def setup(self, stage: str) -> None:
        settings = self.hparams
        tracks = training_tracks(settings["seed"], purpose=1 + self.global_rank)
        self.env = DummyVecEnv([lambda: RacingEnv(tracks, patience=PATIENCE)])
        self.rng = np.random.default_rng([settings["seed"], self.global_rank])
        self.replay = NStepReplayBuffer(
            100_000, self.env.observation_space, self.env.action_space, "cpu", n_steps=3, gamma=settings["gamma"]
        )
        self.state: Any = self.env.reset()
        self.play(WARM_UP_ACTIONS)

    def play(self, actions: int) -> None:
        """Act epsilon-greedily."""
        settings = self.hparams
        epsilon = max(1 - self.episodes_done / settings["exploring_episodes"], 0.05 * self._decay())
        for _ in range(actions):
            action = self._explore() if self.rng.random() < epsilon else self._greedy(self.q, self.state)
            state, reward, done, infos = self.env.step(action)
            later: Any = infos[0]["terminal_observation"][None] if done[0] else state
            if infos[0]["stalled"] and settings["stall_is_final"]:  # nothing more is to be had, so do not bootstrap
                infos[0]["TimeLimit.truncated"] = False
            self.replay.add(self.state, later, action, reward * REWARD_SCALE, done, infos)
            self.state = state
            if done[0]:
                self.episodes_done += 1
                self.frames += infos[0]["frames"]
                self.frames_off_road += infos[0]["frames_off_road"]
                return

    def _decay(self) -> float:
        return float(1 / (1 + self.episodes_done / self.hparams["lr_halving_episodes"]))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        self.play(self.hparams["actions_per_step"])
        states, actions, returns, later, discounts = batch
        with torch.no_grad():
            values = self.target(later * self.gains)
            best = self.choose(values if self.hparams["classic"] else self(later), later)[:, None]
            wanted = returns + discounts * values.gather(1, best).squeeze(1)
        loss = nn.functional.smooth_l1_loss(self(states).gather(1, actions[:, None]).squeeze(1), wanted)
        return loss * float(self.hparams["loss_scale"])

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        polyak_update(self.q.parameters(), self.target.parameters(), self.hparams["target_rate"])
        if self.average is not None:
            polyak_update(self.q.parameters(), self.average.parameters(), self.hparams["averaging"])
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.hparams["lr"] * self._decay()
        self.trainer.should_stop = self.trainer.strategy.broadcast(self.episodes_done >= self.hparams["episodes"])

    def train_dataloader(self) -> DataLoader[Any]:
        size = self.hparams["batch_size"]
        return DataLoader(Replay(self.replay, chunk=8 * size), batch_size=size, collate_fn=_collate)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.q.parameters(), lr=self.hparams["lr"], fused=True)
