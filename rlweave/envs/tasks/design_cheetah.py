"""`rlweave/DesignCheetah-v0`: HalfCheetah with six leg lengths (Luck et al., CoRL 2019)."""

import tempfile
from importlib import resources
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np

from rlweave.envs.design import checked_design
from rlweave.framework.errors import import_extra

_LEGS = ("bthigh", "bshin", "bfoot"), ("fthigh", "fshin", "ffoot")


class DesignCheetah(gym.Env):
    """HalfCheetah-v5, rewarded with max(forward speed / 10, 0).

    The design is a length factor in [0.8, 2] for the back thigh, shin and foot, then the front's.
    All ones is Gymnasium's own model. `simulator` is the `HalfCheetahEnv` of the current design.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        import_extra("mujoco", "mujoco", "rlweave/DesignCheetah-v0")
        self.render_mode = render_mode
        self.design_space = gym.spaces.Box(0.8, 2.0, (6,), np.float64)
        self.simulator = _simulator(np.ones(6), render_mode)
        self.observation_space = self.simulator.observation_space
        self.action_space = self.simulator.action_space

    def set_design(self, design: Any) -> None:
        factors = checked_design(design, self.design_space)
        self.simulator.close()
        self.simulator = _simulator(factors, self.render_mode)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulator.np_random = self.np_random
        return self.simulator.reset()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = self.simulator.step(action)
        kept = {key: info[key] for key in ("x_position", "x_velocity")}
        return obs, max(float(info["x_velocity"]) / 10, 0.0), terminated, truncated, kept

    def render(self) -> Any:
        return self.simulator.render()

    def close(self) -> None:
        self.simulator.close()


def _simulator(factors: np.ndarray, render_mode: str | None) -> Any:
    """The model is compiled anew, so that MuJoCo derives masses, inertias and contacts itself."""
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cheetah.xml")
        path.write_bytes(ElementTree.tostring(_model(factors)))
        return HalfCheetahEnv(str(path), render_mode=render_mode, camera_name="track")


def _model(factors: np.ndarray) -> ElementTree.Element:
    stock = resources.files("gymnasium.envs.mujoco") / "assets" / "half_cheetah.xml"
    model: Any = ElementTree.fromstring(stock.read_bytes())
    bodies = {body.get("name"): body for body in model.iter("body")}
    torso, reach = bodies["torso"], _reach(bodies)
    # The stock model fixes its total mass. With its density fixed instead, longer legs weigh more.
    mass = float(model.find("compiler").attrib.pop("settotalmass"))
    _write(model.find("default/geom"), "density", np.array([mass / _volume(torso)]))
    for name, factor in zip((*_LEGS[0], *_LEGS[1]), factors, strict=True):
        capsule = bodies[name].find("geom")
        _write(capsule, "size", _read(capsule, "size") * [1, factor])
        for part in (capsule, *bodies[name].findall("body")):  # the next joint moves out too
            _write(part, "pos", _read(part, "pos") * factor)
    # The longer leg starts as far above the ground as it did.
    _write(torso, "pos", np.add(_read(torso, "pos"), [0, 0, _reach(bodies) - reach]))
    return model


def _reach(bodies: dict[str, Any]) -> float:
    """How far below the torso the lower of the two feet ends."""
    depths = []
    for leg in _LEGS:
        foot = bodies[leg[-1]].find("geom")
        centre = sum(_read(part, "pos")[2] for part in (*(bodies[name] for name in leg), foot))
        depths.append(_read(foot, "size")[1] * abs(np.cos(_read(foot, "axisangle")[3])) - centre)
    return max(depths)


def _volume(body: ElementTree.Element) -> float:
    """Of all the capsules in and under a body."""
    total = 0.0
    for capsule in body.iter("geom"):
        radius, *half = _read(capsule, "size")
        if not half:
            half = [np.linalg.norm(np.subtract(*_read(capsule, "fromto").reshape(2, 3))) / 2]
        total += np.pi * radius**2 * (2 * half[0] + 4 / 3 * radius)
    return total


def _read(element: ElementTree.Element, name: str) -> np.ndarray:
    return np.array(element.attrib[name].split(), float)


def _write(element: ElementTree.Element, name: str, values: np.ndarray) -> None:
    element.set(name, " ".join(map(repr, values.tolist())))
