"""Gymnasium's CarRacing: a fast simulator, a DQN, a PID controller and the stay-on-track rule."""

from lightning_dfdl.errors import require

for _module in ("gymnasium", "Box2D", "pygame", "stable_baselines3"):
    require(_module, "racing")
