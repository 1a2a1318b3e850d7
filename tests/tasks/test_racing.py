import json
import runpy
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image

gymnasium = pytest.importorskip("gymnasium")

from lightning_dfdl.cli.recipes import find  # noqa: E402
from lightning_dfdl.rules.columns import Columns  # noqa: E402
from lightning_dfdl.tasks.racing.controller import Controller, disturbed_runs  # noqa: E402
from lightning_dfdl.tasks.racing.dqn import DQN  # noqa: E402
from lightning_dfdl.tasks.racing.environment import (  # noqa: E402
    ACTIONS,
    CLOCK,
    CONTROLS,
    SPEED,
    TUNING_TRACKS,
    RacingEnv,
    training_tracks,
)
from lightning_dfdl.tasks.racing.road_rules import stay_on_track  # noqa: E402
from lightning_dfdl.tasks.racing.views import PixelView  # noqa: E402
from tests.tasks.recipes import run_recipe  # noqa: E402

RECIPE = runpy.run_path(str(find("car_racing")))
NAMES = list(ACTIONS)


def test_it_is_the_same_game_as_stock():
    """One whole episode, on the road and off it: the same rewards and ending, and the same view of the road."""
    ours, stock, rng = RacingEnv([7]), gymnasium.make("CarRacing-v3"), np.random.default_rng(0)
    ours.reset()
    stock.reset(seed=7)
    controller, pixels, errors, mirrored, done = Controller(ours.simulator), PixelView(ours.simulator), [], [], False
    while not done:
        action = controller.act() if ours.simulator.frames < 500 else int(rng.choice([7, 7, 1, 5]))
        state, reward, terminated, truncated, info = ours.step(action)
        theirs = 0.0
        for _ in range(3):
            frame, part, *ended, _ = stock.step(CONTROLS[action])
            theirs += part
            if any(ended):
                break
        assert (reward, terminated, truncated) == (theirs, *ended)
        done = terminated or truncated
        if ours.simulator.frames > 50:  # the stock camera has finished zooming in
            grey = (np.abs(frame[:80] - 104.0) < 50).all(axis=2)  # 6 x 5 pixels a cell, with none of our code
            downsampled, view = grey.reshape(16, 5, 16, 6).mean(axis=(1, 3)), state[:256].reshape(16, 16)
            ours.simulator.pixels = frame
            errors.append([np.abs(view - downsampled).mean(), np.abs(state[:256] - pixels()).mean()])
            mirrored.append(np.abs(view[:, ::-1] - downsampled).mean())
    assert 0 < info["frames_off_road"] < info["frames"]
    assert np.max(errors) < 0.04
    assert np.mean(mirrored) > 4 * np.mean(errors), "the comparison can tell a wrong view"


def test_the_papers_nine_actions():
    steer, gas, brake = CONTROLS.T
    assert (len(ACTIONS), (steer < 0).sum(), (steer > 0).sum(), gas.max(), brake.max()) == (9, 3, 3, 0.33, 0.5)
    assert ((CONTROLS != 0).sum(axis=1) <= 1).all()


def test_training_tracks_are_neither_tuned_nor_tested_on():
    assert min(training_tracks(0, 1)) >= TUNING_TRACKS.stop


@pytest.mark.parametrize(
    ("action", "rule"), [("left 3", "heading off to the left"), ("right 3", "heading off to the right")]
)
def test_the_rule_names_the_side_that_the_car_leaves_on(action, rule):
    excursions, env = disturbed_runs(1, seed=0), RacingEnv([0])
    rules = stay_on_track(excursions.states)
    assert 0 <= 3 * len(excursions.states) - excursions.frames < 3
    env.reset()
    for name in ["gas"] * 20 + [action] * 4:
        state = env.step(list(ACTIONS).index(name))[0]
    assert [r.name for r in rules if r.when(state)] == [rule]
    state[CLOCK] = 10 / 50
    assert not any(rules.match(state)), "it applies after the first 10 frames"


def scene(speed, columns, rows=slice(None)):
    """A state whose view has road in these columns and rows. The car is at the bottom, between columns 7 and 8."""
    state = np.zeros(264, dtype=np.float32)
    state[:256].reshape(16, 16)[rows, columns], state[SPEED] = 1, speed / 50
    return state


@pytest.mark.parametrize(
    ("state", "allowed"),
    [
        (scene(70, slice(6, 10)), set(NAMES)),
        (scene(30, slice(6, 10)), set(NAMES) - {"brake"}),
        (scene(50, slice(6, 10), slice(7, None)), set(NAMES) - {"gas"}),
        (scene(60, slice(6, 10), slice(7, None)), {"brake"}),
        (scene(40, slice(6, 12)), {"right 1", "right 2", "right 3", "brake"}),
        (scene(30, slice(4, 8)), {"left 2", "left 3"}),
        (scene(5, slice(4, 8)), set(NAMES) - {"brake"}),
    ],
)
def test_what_the_shield_allows(state, allowed):
    shield = RECIPE["shield_of"](RECIPE["road_rules"]())
    assert {NAMES[action] for action in shield(torch.eye(9), torch.from_numpy(state).repeat(9, 1))} == allowed


def test_the_rules_read_a_batch_as_they_read_its_rows():
    states = np.array(disturbed_runs(1, seed=0).states)
    states[:, SPEED] = np.random.default_rng(0).uniform(0, 2, len(states))
    for rule in RECIPE["road_rules"]():
        found = rule.when.of_batch(Columns(states))
        assert found.tolist() == [rule.when(state) for state in states] and 0 < found.sum() < len(states)


@pytest.mark.parametrize("learner", ["TUNED", "LARGER_STEPS"])
def test_the_shield_decides_every_action_and_every_later_value(learner):
    def never_gas(scores, states):
        return scores.index_fill(1, torch.tensor(NAMES.index("gas")), -1e9).argmax(dim=1)

    agent = DQN(20, **RECIPE[learner], shield=never_gas)
    with torch.no_grad():
        for network in (agent.q, agent.target, agent.average):
            getattr(network[-1], "advantage", network[-1]).bias[NAMES.index("gas")] = 100
    L.Trainer(max_steps=20, accelerator="cpu", logger=False, enable_checkpointing=False).fit(agent)
    assert agent.episodes_done >= RECIPE[learner]["exploring_episodes"], "it has explored, and then been greedy"
    assert {NAMES[a] for a in agent.replay.actions[: agent.replay.pos].ravel()} == set(NAMES) - {"gas"}
    assert NAMES[agent.predict(agent.state[0])[0]] != "gas"
    assert agent.training_step(next(iter(agent.train_dataloader())), 0) < 10, "the gas's 100 is never counted on"


@pytest.mark.parametrize(("classic", "later_value"), [(True, 8.0), (False, 0.0)])
def test_which_network_picks_the_later_action(classic, later_value, monkeypatch):
    agent = DQN(1, classic=classic)
    agent.q, agent.target = torch.nn.Linear(len(agent.gains), 9), torch.nn.Linear(len(agent.gains), 9)
    agent.q.bias.data, agent.target.bias.data = -torch.arange(9.0), torch.arange(9.0)
    monkeypatch.setattr(agent, "play", lambda actions: None)
    state = torch.zeros(1, len(agent.gains))
    loss = agent.training_step([state, torch.tensor([0]), torch.tensor([2.0]), state, torch.tensor([0.5])], 0)
    assert loss.item() == 2 + 0.5 * later_value - 0.5  # Huber's loss, where the error is over 1


def test_the_default_run_is_guarded_and_audited():
    baseline, guarded = run_recipe("car_racing", "--quick")[0]["results"]
    assert (baseline["variant"], guarded["variant"], guarded["controller frames"]) == ("baseline", "guarded", 0)
    assert guarded["adherence"] == 1 and baseline["of them off road"] > 10 * guarded["of them off road"]
    assert "follow the road left" in Path("out/report.html").read_text(encoding="utf-8")


def test_the_recipe_runs_by_name_from_an_empty_folder():
    command = [
        Path(sys.executable).parent / "lightning",
        "run",
        "car_racing",
        "--quick",
        "--search",
        "2",
        "--out",
        "out",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    baseline, guided = json.loads(Path("out/metrics.json").read_text())["results"]
    assert (baseline["variant"], baseline["controller frames"], guided["variant"]) == ("baseline", 0, "steer-back")
    assert guided["controller frames"] > 1000 and 0 <= guided["off road"] <= 1
    assert "winner: alpha" in printed and "steer-back" in printed
    assert Image.open("out/lap.gif").n_frames > 10 and Image.open("out/learning_curve.png").width > 500


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    from lightning_dfdl.errors import MissingExtraError, require

    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[racing\]"'):
        require("stable_baselines3", "racing")
