"""Lists a learner's keywords in its docstring, so that `help` shows its options too."""

import dataclasses
import inspect
import textwrap
from typing import Any, get_args

import docstring_parser

from rlweave.framework.options import Options

_USUAL = {
    "observation_space": "The space of one environment's observations.",
    "action_space": "The space of its actions.",
    "inner": "The policy that it wraps.",
    "encoder": "A module of your own, from prepared observations to features [batch, width].",
    "critic_encoder": "The same for the critic, if it is not to be like the actor's.",
    "actor": "A module of your own in place of the actor's MLP. It is given the features.",
    "critic": "A module of your own in place of the critic's MLP.",
    "extra_loss": "A function of the policy and the batch, whose result is added to the loss.",
    "extra_critic_loss": "The same, for the critics' loss.",
}
_MEMORY = "A recurrent module of your own, or a function from its input's width to one."
_SHARED = {
    "seed": "Seeds the weights and all sampling. Default: `0`.",
    "device": "Where the networks live. Default: `'cpu'`.",
    "compile": "Compile the update. Default: `False`.",
}


class KeywordsDoc:
    """Stands for `__doc__`. It reads the options' docstrings from their source, on demand."""

    def __init__(self, text: str | None) -> None:
        self._text = inspect.cleandoc(text or "")

    def __get__(self, instance: Any, kind: Any) -> str:
        bases = (x for base in kind.__mro__ for x in vars(base).get("__orig_bases__", ()))
        found = (x for base in bases for x in get_args(base) if isinstance(x, type))
        if (options := next((x for x in found if issubclass(x, Options)), None)) is None:
            return self._text
        own = inspect.signature(kind.__init__).parameters
        helps = {
            name: _USUAL[name] for name in own if name in _USUAL and f"{name}:" not in self._text
        }
        helps |= {"memory": _MEMORY} if hasattr(options, "lstm_size") else {}
        lines = (
            textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, text in (helps | _SHARED | _option_helps(options)).items()
        )
        return "\n".join([self._text, "", "Keyword Args:", *lines]).strip()


def _option_helps(options: Any) -> dict[str, str]:
    texts: dict[str, Any] = {}
    for base in (base for base in options.__mro__[::-1] if issubclass(base, Options)):
        texts |= {
            x.arg_name: x.description for x in docstring_parser.parse_from_object(base).params
        }
    helps = {}
    for field in dataclasses.fields(options):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        helps[field.name] = f"{texts.get(field.name, '')} Default: `{default!r}`.".strip()
    return helps
