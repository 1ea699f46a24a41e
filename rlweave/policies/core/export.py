"""A policy as one ONNX file, from raw observations to actions that the environment accepts."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.envs.spaces import Leaf
from rlweave.framework.devices import torch_dtype
from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.files import replacing
from rlweave.policies.core.policy import Policy

_OPSET = 18
_EXAMPLE_ROWS = 2  # torch would take a batch of 1 for a constant


def export_onnx(
    policy: Policy[Any], path: str | os.PathLike[str], *, mask_key: str | None = "action_mask"
) -> None:
    """Write what `policy.act(obs)` computes, for a batch of any size.

    The inputs are `obs` (or `obs.KEY` for each leaf that the actor sees), then `action_mask` if
    it learned with masks that are not among those, as `mask_key`, then `last_reward` if it is
    shown that, then `state` if it is recurrent. The outputs are `action` (or `action.KEY`), then
    `next_state`. Leaves have their spaces' dtypes.
    """
    if not isinstance(policy, Policy):
        raise ConfigError(f"only a subclass of Policy can be exported, not {type(policy).__name__}")
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx", "exporting to ONNX")
    policy._structure.refresh()
    actor = _Actor(policy, mask_key)
    examples, batch = actor.examples(), torch.export.Dim("batch")
    outputs = [*_names("action", policy.actions.leaves), *["next_state"] * bool(policy.state_size)]
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                actor,
                (list(examples.values()),),
                input_names=list(examples),
                output_names=outputs,
                dynamic_shapes=([{0: batch}] * len(examples),),
                opset_version=_OPSET,
                optimize=False,  # it would drop an added 1e-8, as if that were 0
                verbose=False,
            )
            optimizer = import_extra("onnxscript.optimizer", "onnx", "exporting to ONNX")
            optimizer.fold_constants(program.model)
            optimizer.remove_unused_nodes(program.model)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"this policy cannot be exported ({reason}); its networks must use only operations "
            "that ONNX has, and must not branch on their data"
        ) from error
    model = program.model_proto
    if not all(value.type.tensor_type.shape.dim[0].dim_param for value in model.graph.input):
        raise ConfigError("a network fixes the batch size; write x.shape[0] in it, not len(x)")
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths in them
    with replacing(Path(path)) as file:
        file.write(model.SerializeToString())


class _Actor(nn.Module):
    """`Policy.choose` without noise, between the environment's dtypes and the policy's."""

    def __init__(self, policy: Policy[Any], mask_key: str | None) -> None:
        super().__init__()
        self.policy = policy
        self.training = False  # `eval()` would reach into the caller's policy
        leaves = policy.acts_on.leaves if policy.masked else []
        self.mask_leaves = [k for k, leaf in enumerate(leaves) if leaf.keys[:1] == (mask_key,)]
        self.takes_mask = bool(policy.masked) and not self.mask_leaves
        self.takes_reward = policy._remembering._memory.shows_reward
        self.casts = nn.ModuleList(_Cast(leaf, policy.device) for leaf in policy.actions.leaves)
        self.dtypes = [torch_dtype(leaf.dtype) for leaf in policy.acts_on.leaves]

    def examples(self) -> dict[str, Tensor]:
        """The inputs, by name and in order."""
        policy, leaves = self.policy, self.policy.acts_on.leaves
        kinds = {
            name: (leaf.shape, torch_dtype(leaf.space.dtype))
            for name, leaf in zip(_names("obs", leaves), leaves, strict=True)
        }
        if self.takes_mask:
            kinds["action_mask"] = (policy.layout.logits,), torch.bool
        if self.takes_reward:
            kinds["last_reward"] = (), torch.float32
        if policy.state_size:
            kinds["state"] = (policy.state_size,), torch.float32
        return {
            name: torch.zeros(_EXAMPLE_ROWS, *shape, dtype=dtype, device=policy.device)
            for name, (shape, dtype) in kinds.items()
        }

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        policy, rows = self.policy, inputs[0].shape[0]
        leaves = [inputs[k].to(dtype) for k, dtype in enumerate(self.dtypes)]
        mask = inputs[len(leaves)] if self.takes_mask else None
        if self.mask_leaves:
            mask = torch.cat([leaves[k].reshape(rows, -1).bool() for k in self.mask_leaves], 1)
        state = inputs[-1] if policy.state_size else None
        if self.takes_reward:
            state = torch.cat([inputs[-1][:, :-1], inputs[-2][:, None]], 1)
        noise = torch.zeros(rows, policy.noise_size, device=policy.device)
        action, _, state = policy.choose(policy.acts_on.to_tree(leaves), noise, mask, state)
        parts = policy.actions.from_tree(action)
        outputs = [cast(parts[k]) for k, cast in enumerate(self.casts)]
        return outputs if state is None else [*outputs, state]


class _Cast(nn.Module):
    """One leaf of an action, inside its bounds and in its space's dtype."""

    low: Tensor
    high: Tensor

    def __init__(self, leaf: Leaf, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.is_box = torch_dtype(leaf.space.dtype), leaf.is_box
        # A bound such as 0.1 in float64 lies between two float32 numbers.
        wide = torch.float32 if leaf.space.dtype == np.float32 else torch.float64
        for name in ("low", "high") if leaf.is_box else ():
            self.register_buffer(name, torch.tensor(getattr(leaf.space, name)).to(device, wide))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_box:
            x = x if self.dtype.is_floating_point else x.round()
            x = x.to(self.low.dtype).maximum(self.low).minimum(self.high)
        return x.to(self.dtype)


def _names(root: str, leaves: list[Leaf]) -> list[str]:
    names = [".".join((root, *leaf.path)) for leaf in leaves]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"two leaves would both be called {name}; rename the key with a dot")
    return names


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and on packages that no policy needs."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
