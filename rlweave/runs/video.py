"""Films an episode for `rlweave eval --video`. Frames go straight to ffmpeg, and none is kept."""

import functools
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs import EnvManager, make_env
from rlweave.envs.agents.make import Agents
from rlweave.envs.make import env_factory
from rlweave.framework.errors import (
    CheckpointError,
    ConfigError,
    EnvError,
    MissingExtraError,
    RlweaveError,
    import_extra,
)
from rlweave.framework.files import output_file, replacing
from rlweave.recipes import RecipeConfig
from rlweave.runs import building, folders

_ENCODINGS = {
    # Players want 4:2:0 colour, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -crf 18 -pix_fmt yuv420p -f mp4",
    # One palette for the whole film would make ffmpeg hold every frame. Browsers slow down a GIF
    # that has over 50 frames a second.
    ".gif": "-vf fps=min(50\\,source_fps),split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1:dither=none -f gif",
}
_USUAL_FPS = 30


@contextmanager
def filmed_env(config: RecipeConfig, count: int, seed: int, path: Path) -> Iterator[EnvManager]:
    """`count` separate environments. The first episode of the first one is written to `path`."""
    if config.vector == "tensor" and folders.is_users(config.env):
        raise ConfigError("a simulator cannot be filmed from here; use its own viewer or recorder")
    output_file("--video", path, _ENCODINGS)
    ffmpeg = import_extra("imageio_ffmpeg", "video", "--video")
    keywords = {**config.env_kwargs, "render_mode": "rgb_array"}
    with ExitStack() as stack:
        for driver in {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - {*os.environ}:
            os.environ[driver] = "dummy"  # pygame needs no screen to draw
            stack.callback(os.environ.pop, driver, None)
        shape, fps = _test_shot(config, keywords)
        write = stack.enter_context(_encoder(ffmpeg.get_ffmpeg_exe(), path, shape, fps))
        unused, build = [write], _factory(config, keywords, config.wrappers)

        def first_only(env: gym.Env) -> gym.Env:
            return _Camera(env, unused.pop()) if unused else env

        options: Any = {"wrappers": [first_only], "mask_key": config.mask_key}
        try:
            with make_env(build, count, as_is=config.env_as_is, seed=seed, **options) as env:
                yield env
        except EnvError as error:  # the camera's own errors pass through the manager
            if isinstance(error.__cause__, RlweaveError):
                raise error.__cause__ from None
            raise


def _factory(
    config: RecipeConfig, keywords: dict[str, Any], wrappers: Sequence[str] = ()
) -> Callable[[], gym.Env]:
    """Of one environment. Several agents' is a whole world, which is filmed as any other."""
    build = env_factory(config.env, keywords, wrappers, as_is=config.env_as_is)
    return functools.partial(Agents(**config.agent_keywords()).world, build, config.mask_key)


def _test_shot(config: RecipeConfig, keywords: dict[str, Any]) -> tuple[tuple[int, ...], float]:
    """The shape of a frame, and the frames in a second."""
    factory = functools.partial(_factory, config)
    with building.unbuildable_as_bad_input():
        make_env(factory(config.env_kwargs, config.wrappers), as_is=config.env_as_is).close()
    try:
        with factory(config.env_kwargs)() as plain:
            if "rgb_array" not in plain.metadata.get("render_modes", ()):
                raise ConfigError("'rgb_array' is not in its metadata['render_modes']")
        with factory(keywords, config.wrappers)() as env:
            env.reset(seed=0)
            shape = _frame(env).shape
        return shape, env.metadata.get("render_fps") or _USUAL_FPS
    except gym.error.DependencyNotInstalled as error:
        raise MissingExtraError.of("video", f"drawing {config.env}") from error
    except (Exception, SystemExit) as error:
        is_mujoco = "mujoco" in type(error).__module__ or "MUJOCO_GL" in str(error)
        fix = "give it render_mode='rgb_array', or leave out --video"
        fix = "without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa" if is_mujoco else fix
        raise ConfigError(f"{config.env} cannot be filmed: {error}; {fix}") from error


def _frame(env: gym.Env) -> np.ndarray:
    with _following(env.unwrapped):
        frame: Any = env.render()
    if not isinstance(frame, np.ndarray) or frame.shape[2:] != (3,) or frame.dtype != np.uint8:
        given = f"{frame.dtype} {list(frame.shape)}" if isinstance(frame, np.ndarray) else frame
        raise ConfigError(f"render() gave {given!s:.40}, not uint8 [height, width, 3]")
    return frame


@contextmanager
def _following(env: Any) -> Iterator[None]:
    """Gymnasium's MuJoCo robots run out of its default camera's sight, so take their own."""
    renderer = getattr(env, "mujoco_renderer", None)
    if renderer is None or env.camera_id is not None or env.camera_name is not None:
        yield
        return
    names = [env.model.camera(k).name for k in range(env.model.ncam)]
    before = renderer.camera_id
    renderer.camera_id = names.index("track") if "track" in names else before
    try:
        yield
    finally:
        renderer.camera_id = before  # observations may be rendered too


class _Camera(gym.Wrapper):
    """Hands over each frame of one episode, the first and the last one too."""

    def __init__(self, env: gym.Env, write: Callable[[np.ndarray], None]) -> None:
        super().__init__(env)
        self._write, self._is_rolling = write, True

    def reset(self, **options: Any) -> Any:
        start = self.env.reset(**options)
        if self._is_rolling:
            self._write(_frame(self.env))
        return start

    def step(self, action: Any) -> Any:
        outcome = _, _, terminated, truncated, _ = self.env.step(action)
        if self._is_rolling:
            self._write(_frame(self.env))
            self._is_rolling = not (terminated or truncated)
        return outcome


@contextmanager
def _encoder(
    program: str, path: Path, shape: tuple[int, ...], fps: float
) -> Iterator[Callable[[np.ndarray], None]]:
    source = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {float(fps)} -i -"
    arguments = [*source.split(), *_ENCODINGS[path.suffix.lower()].split()]
    with replacing(path) as file:
        process: Any = subprocess.Popen(
            [program, *arguments, f"file:{file.name}"], stdin=subprocess.PIPE
        )

        def write(frame: np.ndarray) -> None:
            if frame.shape != shape:
                raise ConfigError(f"render() gave {shape}, then {frame.shape}; keep to one size")
            with suppress(BrokenPipeError):  # the exit status tells
                process.stdin.write(frame.tobytes())

        try:
            yield write
        except BaseException:
            process.kill()
            raise
        finally:
            process.communicate()
        if process.returncode:
            raise CheckpointError(f"ffmpeg could not write {path}; check the disk's free space")
