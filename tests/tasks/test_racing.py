import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

gymnasium = pytest.importorskip("gymnasium")

from lightning_dfdl.tasks.racing.controller import Controller, disturbed_runs  # noqa: E402
from lightning_dfdl.tasks.racing.environment import ACTIONS, CLOCK, CONTROLS, TUNING_TRACKS, RacingEnv, training_tracks  # noqa: E402
from lightning_dfdl.tasks.racing.road_rules import stay_on_track  # noqa: E402
from lightning_dfdl.tasks.racing.views import PixelView  # noqa: E402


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
