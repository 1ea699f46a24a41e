"""`rlweave export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from rlweave.cli import runs
from rlweave.cli.flags import output_file, parse
from rlweave.cli.saved_policy import policy_and_design
from rlweave.envs.registry import is_atari
from rlweave.framework.errors import ConfigError, import_extra
from rlweave.middleware.methods.design import design_of
from rlweave.policies.core.export import export_onnx
from rlweave.policies.core.fixed import Frozen
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import RecipeConfig

_NO_UNITS = ("NormalizeReward", "ClipReward", "TimeLimit", "RecordEpisodeStatistics")


@dataclass(frozen=True)
class ExportFlags:
    """Write a run's policy as one ONNX file, from raw observations to the environment's actions."""

    dir: tyro.conf.Positional[Path]
    """The run's folder."""
    output: Path | None = None
    """The file to write; by default policy.onnx, or policy-best.onnx, in the run's folder."""
    best: bool = False
    """Take the policy of the best evaluation, not the latest one."""
    group: str | None = None
    """With several agents, the one group to write. By default each gets policy-GROUP.onnx."""
    trust_code: bool = False
    """Run whatever code the run names."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)
    snapshot = read_snapshot(flags.dir, best=flags.best)
    members = snapshot.get("members", {})
    groups = [flags.group] if flags.group else [name for name in members if members[name]]
    if flags.output and len(groups) > 1:
        raise ConfigError(f"--output is one file; add --group, with one of {', '.join(groups)}")
    for group in groups or [None]:
        known = snapshot.get("groups", {}).get(group)
        path = _export(flags, group, known, is_named=len(members) > 1)
        _describe(path)
    if (design := design_of(snapshot)) is not None:
        print(f"its observations include the design, which is {design}")
    if ((home := runs.home_of(flags.dir)) / runs.CONFIG).is_file():
        _describe_wrappers(runs.stored_config(home, trust_code=flags.trust_code))


def _describe_wrappers(config: RecipeConfig) -> None:
    """The model acts as `policy.act` does. Of the wrappers, only the normaliser's job is in it."""
    is_inside = "" if config.env_as_is else "NormalizeObservation"
    names = [
        x for x in config.wrappers if x.partition("(")[0].strip() not in (is_inside, *_NO_UNITS)
    ]
    if is_atari(config.env) and not config.env_as_is:
        names.insert(0, "the Atari protocol")
    if names:
        print(
            f"its observations and actions are in the units of the wrappers {', '.join(names)}, "
            "which it does not include; put them around the environment that it acts in"
        )


def _export(flags: ExportFlags, group: str | None, known: Any, *, is_named: bool) -> Path:
    policy, _ = policy_and_design(
        flags.dir, best=flags.best, trust_code=flags.trust_code, group=group
    )
    usual = flags.dir / ("policy-best.onnx" if flags.best else "policy.onnx")
    if flags.dir.is_file():  # one snapshot
        usual = flags.dir.with_suffix(".onnx")
    usual = usual.with_stem(f"{usual.stem}-{group}") if is_named else usual
    path = output_file("--output", flags.output or usual, [".onnx"])
    mask_key = known["mask_key"] if known else RecipeConfig.mask_key
    if ((home := runs.home_of(flags.dir)) / runs.CONFIG).is_file():
        mask_key = runs.stored_config(home, trust_code=flags.trust_code).mask_key
    export_onnx(policy.policy if isinstance(policy, Frozen) else policy, path, mask_key=mask_key)
    return path


def _describe(path: Path) -> None:
    print(f"wrote {path}")
    onnx = import_extra("onnx", "onnx", "exporting to ONNX")
    graph = onnx.load(path).graph
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            kind = value.type.tensor_type
            shape = ", ".join(["batch", *(str(dim.dim_value) for dim in kind.shape.dim[1:])])
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            print(f"  {side:7}{value.name}: {dtype} [{shape}]")
