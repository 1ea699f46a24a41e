"""Writes docs/reference.md from the stock middleware's declarations: python -m tests.reference"""

import functools
import inspect
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import rlweave.middleware as stock
from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.framework.declare import walk
from rlweave.recipes import RECIPES
from tests.runs import tiny_config
from tests.testing.test_stock_declarations import CASES, NOT_MIDDLEWARE

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
CARDS = "pettingzoo/tests.agents.games"
HEAD = """\
# Middleware reference

All are in `rlweave.middleware`. Reads and writes cover a middleware's every form; `task.describe()`
shows those of yours. [Stock middleware](middleware.md) explains the options of the core ones, and
`help()` those of any. `python -m tests.reference` writes this page from the declarations.
"""
# By the modules of rlweave.middleware.
SECTIONS = {
    "Collecting": ["collect", "schedule", "curricula"],
    "Rewards and returns": ["reward", "estimate"],
    "Training": ["feed", "minibatch", "train", "initialize", "restart", "nest"],
    "Reporting": ["evaluate", "log", "checkpoint"],
    "[Ray](scaling.md)": ["remote_collect", "remote_evaluate"],
    "[Several agents](agents.md)": ["groups", "opponents"],
    "[Distillation](distillation.md)": ["teacher"],
    "[Offline learning](offline.md)": ["offline"],
    "[Curiosity](recipes/ppo-rnd.md)": ["curiosity"],
    "[Goals](recipes/sac-her.md)": ["hindsight"],
    "[Latent actions](recipes/hyar.md)": ["latent"],
    "[Learned rewards](recipes/trex.md)": ["learned_reward"],
    "[Designs](recipes/coadapt.md)": ["design"],
    "[Failures and shields](recipes/safe-sac.md)": ["failure", "shield"],
}


def declarations(folder):
    """Every declaration that the unit cases and the recipes make, by name. Nothing is run."""
    steps = [step for _, build, _ in CASES for step in build(folder)]
    for name, recipe in RECIPES.items():
        with recipe.build(tiny_config(name), folder) as task:
            steps += [*task.steps, *getattr(task.objects.get("reward_task"), "steps", ())]
    with RECIPES["ppo"].build(tiny_config("ppo", CARDS, self_play=True), folder) as game:
        steps += game.steps
    policy, factory = task.objects["policy"], functools.partial(make_env, "Pendulum-v1")
    remote = [
        stock.remote_evaluator(policy, factory, env_steps=1),
        stock.remote_collector(policy, factory, workers=1, num_envs=1, steps=1),
        stock.remote_collector(policy, factory, workers=1, num_envs=1, episodes=1),
    ]
    Task(OnlineRLContext()).use(*remote).close()
    found = defaultdict(list)
    for declaration in walk(
        [*steps, *remote, stock.initializer(folder), stock.reward_relabeler(max, data="train_data")]
    ):
        found[declaration.name].append(declaration)
    return found


def fields(names):
    """Leaves are named only where there are few of them."""
    names = sorted({re.sub(r"\.\*$|(?<=_kwargs)\..*", "", name) for name in names})
    roots = [name.partition(".")[0] for name in names]
    shown = {
        root if root in names or roots.count(root) > 4 else name
        for root, name in zip(roots, names, strict=True)
    }
    shown -= {part for name in shown if "|" in name for part in name.split("|")}
    return ", ".join(f"`{name}`".replace("|", "` or `") for name in sorted(shown))


def row(name, made):
    assert made, f"no case and no recipe makes {name}"
    factory = getattr(stock, name)
    required = [
        "*" * (p.kind is p.VAR_POSITIONAL) + p.name + "=" * (p.kind is p.KEYWORD_ONLY)
        for p in inspect.signature(factory).parameters.values()
        if p.default is p.empty and p.kind is not p.VAR_KEYWORD
    ]
    required += ["…"] * (len(required) < len(inspect.signature(factory).parameters))
    summary = " ".join(inspect.getdoc(factory).partition("\n\n")[0].split())
    reads = fields(x for d in made for x in d.reads)
    if later := fields(x for d in made for x in d.reads_after):
        reads = f"{reads}; afterwards {later}".removeprefix("; ")
    writes = fields(x for d in made for x in (*d.gives, *d.writes))
    return f"| `{name}({', '.join(required)})` | {summary} | {reads} | {writes} |"


def page():
    with tempfile.TemporaryDirectory() as folder:
        found = declarations(Path(folder))
    left, parts = sorted({*stock.__all__} - NOT_MIDDLEWARE), [HEAD]
    for title, modules in SECTIONS.items():
        rows = ["| middleware | what it does | reads | writes |", "|---|---|---|---|"]
        for module in modules:
            for name in [x for x in left if getattr(stock, x).__module__.endswith(f".{module}")]:
                rows.append(row(name, found[name]))
                left.remove(name)
        parts.append("\n".join([f"## {title}\n", *rows, ""]))
    assert not left, f"no section holds {left}"
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
