"""`rlweave export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlweave.cli import runs
from rlweave.cli.flags import output_file, parse
from rlweave.cli.saved_policy import policy_and_design
from rlweave.framework.errors import import_extra
from rlweave.policies.core.export import export_onnx
from rlweave.recipes import RecipeConfig


@dataclass(frozen=True)
class ExportFlags:
    """Write a run's policy as one ONNX file, from raw observations to the environment's actions."""

    dir: tyro.conf.Positional[Path]
    """The run's folder."""
    output: Path | None = None
    """The file to write; by default policy.onnx, or policy-best.onnx, in the run's folder."""
    best: bool = False
    """Take the policy of the best evaluation, not the latest one."""
    trust_code: bool = False
    """Run whatever code the run names."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)
    policy, _ = policy_and_design(flags.dir, best=flags.best, trust_code=flags.trust_code)
    usual = flags.dir / ("policy-best.onnx" if flags.best else "policy.onnx")
    if flags.dir.is_file():  # one snapshot
        usual = flags.dir.with_suffix(".onnx")
    path = output_file("--output", flags.output or usual, [".onnx"])
    mask_key = RecipeConfig.mask_key
    if (flags.dir / runs.CONFIG).is_file():
        mask_key = runs.stored_config(flags.dir, trust_code=flags.trust_code).mask_key
    export_onnx(policy, path, mask_key=mask_key)
    print(f"wrote {path}")
    onnx = import_extra("onnx", "onnx", "exporting to ONNX")
    graph = onnx.load(path).graph
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            kind = value.type.tensor_type
            shape = ", ".join(["batch", *(str(dim.dim_value) for dim in kind.shape.dim[1:])])
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            print(f"  {side:7}{value.name}: {dtype} [{shape}]")
