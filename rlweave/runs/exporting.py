"""Exports a saved policy."""

from pathlib import Path
from typing import NamedTuple

from rlweave.envs.registry import is_atari
from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.files import output_file
from rlweave.framework.process import process_restored
from rlweave.middleware.methods.design import design_of
from rlweave.policies.core.export import export_onnx
from rlweave.policies.core.fixed import Frozen
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import RecipeConfig
from rlweave.runs import folders
from rlweave.runs.folders import Folder, PathLike
from rlweave.runs.saved_policy import policy_and_design

_NO_UNITS = ("NormalizeReward", "ClipReward", "TimeLimit", "RecordEpisodeStatistics")


class Export(NamedTuple):
    """The `files` that were written, and `notes` on what a program that uses them must know."""

    files: list[Path]
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([*map(_described, self.files), *self.notes])


@process_restored()
def export(
    run: Folder, /, output: PathLike | None = None, *, best: bool = False, group: str | None = None
) -> Export:
    """Write a run's policy as one ONNX file, from raw observations to the environment's actions.

    Args:
        output: The file to write; by default policy.onnx, or policy-best.onnx, in the run's folder.
        best: Take the policy of the best evaluation, not the latest one.
        group: With several agents, the one group to write. By default each gets policy-GROUP.onnx.
    """
    snapshot = read_snapshot(run.path, best=best)
    members = snapshot.get("members", {})
    groups = [group] if group else [name for name in members if members[name]]
    if output and len(groups) > 1:
        raise ConfigError(f"--output is one file; add --group, with one of {', '.join(groups)}")
    usual = run.path / ("policy-best.onnx" if best else "policy.onnx")
    usual = run.path.with_suffix(".onnx") if run.path.is_file() else usual
    config = run.config if (folders.home_of(run.path) / folders.CONFIG).is_file() else None
    result = Export([], _wrapper_notes(config) if config else [])
    for name in groups or [None]:
        policy, _ = policy_and_design(run, best=best, group=name)
        own = usual.with_stem(f"{usual.stem}-{name}") if len(members) > 1 else usual
        result.files.append(path := output_file("--output", output or own, [".onnx"]))
        known = snapshot.get("groups", {}).get(name, {"mask_key": RecipeConfig.mask_key})
        mask_key = config.mask_key if config else known["mask_key"]
        export_onnx(
            policy.policy if isinstance(policy, Frozen) else policy, path, mask_key=mask_key
        )
    if (design := design_of(snapshot)) is not None:
        result.notes.append(f"its observations include the design, which is {design}")
    return result


def _wrapper_notes(config: RecipeConfig) -> list[str]:
    """The model acts as `policy.act` does. Of the wrappers, only the normaliser's job is in it."""
    is_inside = "" if config.env_as_is else "NormalizeObservation"
    names = [
        x for x in config.wrappers if x.partition("(")[0].strip() not in (is_inside, *_NO_UNITS)
    ]
    if is_atari(config.env) and not config.env_as_is:
        names.insert(0, "the Atari protocol")
    note = (
        f"its observations and actions are in the units of the wrappers {', '.join(names)}, "
        "which it does not include; put them around the environment that it acts in"
    )
    return [note] if names else []


def _described(path: Path) -> str:
    onnx = import_extra("onnx", "onnx", "exporting to ONNX")
    graph, lines = onnx.load(path).graph, [f"wrote {path}"]
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            kind = value.type.tensor_type
            shape = ", ".join(["batch", *(str(dim.dim_value) for dim in kind.shape.dim[1:])])
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            lines.append(f"  {side:7}{value.name}: {dtype} [{shape}]")
    return "\n".join(lines)
