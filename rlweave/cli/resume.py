"""`rlweave resume`."""

from collections.abc import Sequence

from rlweave.cli.flags import RUN, TRUST, flags_of, keywords_for, parse
from rlweave.framework import ConfigError, tune_process
from rlweave.framework.origins import SWEEP
from rlweave.runs import (
    Run,
    resume_sweep,
)

_DIR = *RUN[:2], "The folder of the run or the sweep."
ResumeFlags = flags_of(Run.resume, dir=_DIR, trust_code=TRUST)


def main(arguments: Sequence[str]) -> None:
    flags = parse(ResumeFlags, "resume", arguments)
    tune_process()
    if not (flags.dir / SWEEP).is_file():
        Run(flags.dir, flags.trust_code).resume(**keywords_for(Run.resume, flags))
    elif (flags.max_env_steps, flags.max_train_iters) != (None, None):
        raise ConfigError("a sweep keeps its limits; give a new one to any one of its runs")
    else:
        resume_sweep(flags.dir, trust_code=flags.trust_code)
