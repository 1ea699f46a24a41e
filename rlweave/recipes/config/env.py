"""The settings that say which environment a run uses, and how it is stepped."""

from dataclasses import dataclass, field
from typing import Any

from rlweave.envs import EnvManager, make_env
from rlweave.envs.agents.make import USUAL_MOST_AGENTS, TeamReward
from rlweave.envs.atari.settings import with_episodic_life
from rlweave.envs.make import USUAL_TIMEOUT, Vectorizer
from rlweave.envs.registry import is_atari
from rlweave.framework.options import Count, Natural, Options, Positive


@dataclass(frozen=True, kw_only=True)
class EnvOptions(Options):
    env: str
    """A Gymnasium id, module:Class or module:Id for one of yours, or pettingzoo/MODULE."""
    seed: Natural = 0
    """Seeds the environments, the weights and all sampling."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords for the environment, overriding the preset's: key=value …, or one JSON object."""
    wrappers: tuple[str, ...] = ()
    """Wrappers, inner first, such as 'FrameStackObservation(4)' or 'module:Name'."""
    vector: Vectorizer = "separate"
    """Separate environments, Gymnasium's native vectors, EnvPool's, or a tensor simulator."""
    action_bound: Positive | None = None
    """For a tensor simulator, limit Box actions to this size; sac and td3 need bounds."""
    env_workers: Natural = 0
    """Processes to step the environments in; 0 uses this one."""
    env_timeout: Positive | None = USUAL_TIMEOUT
    """Seconds that environments may take to answer. The default holds only for env_workers."""
    env_restart: bool = False
    """Replace a worker that fails, and count its episodes as truncated."""
    mask_key: str | None = "action_mask"
    """The observation key or info key of the action mask; None ignores masks."""
    env_as_is: bool = False
    """No Atari protocol, NormalizeObservation stays a wrapper, and text in keywords stays text."""
    episodic_life: bool = False
    """On Atari, end an episode for learning at a lost life, unless env_kwargs decide that."""
    groups: dict[str, Any] = field(default_factory=dict)
    """Agents that share a policy: red='red_*' blue=b0,b1. By default, those that are alike."""
    agent_index: bool = False
    """Show each of several agents its place in its group."""
    world_state: bool = False
    """Show the critics of several agents the world's state, or else all agents' observations."""
    team_reward: TeamReward | None = None
    """Each of several agents learns from the mean reward of its group, or of all agents."""
    pool_agents_above: Count | None = USUAL_MOST_AGENTS
    """With more agents and no state(), the world's state is each group's mean and deviation."""

    def make_env(self, num_envs: int | None = None, *, seed: int | None = None) -> EnvManager:
        """The training environments or, with arguments, others of the same kind."""
        ends_lives = self.episodic_life and not self.env_as_is and is_atari(self.env)
        return make_env(
            self.env,
            num_envs or 1,
            seed=self.seed if seed is None else seed,
            env_kwargs=with_episodic_life(self.env_kwargs) if ends_lives else self.env_kwargs,
            wrappers=self.wrappers,
            vector=self.vector,
            workers=min(self.env_workers, num_envs or self.env_workers),
            timeout=self.env_timeout,
            restart=self.env_restart,
            mask_key=self.mask_key,
            as_is=self.env_as_is,
            device=getattr(self, "device", None) if self.vector == "tensor" else None,
            action_bound=self.action_bound,
            **self.agent_keywords(),
        )

    def agent_keywords(self) -> dict[str, Any]:
        """The keywords of `make_env` that are about several agents."""
        names = ("groups", "agent_index", "world_state", "team_reward", "pool_agents_above")
        return {name: getattr(self, name) for name in names}
