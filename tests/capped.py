"""Runs snippets that ask for absurd sizes, all in one process with little memory and time.

    def test_it():
        assert_refused({"Layer(10**9)": "width"}, setup="from somewhere import Layer")

A snippet may call `cli("train ppo ...")`, which raises what the command reports. It runs in an
empty folder of its own.
"""

import contextlib
import io
import json
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

MEMORY = 3 << 30
SECONDS = 20  # of processor time for each snippet, which a busy machine does not stretch


def assert_refused(cases, setup=""):
    """Each snippet must raise one of rlweave's errors, whose message matches its pattern."""
    outcomes = run_capped(list(cases), setup)
    wrong = {
        code: outcome
        for (code, pattern), outcome in zip(cases.items(), outcomes, strict=True)
        if not (outcome.startswith("refused: ") and re.search(pattern, outcome, re.DOTALL))
    }
    assert not wrong, "\n".join(f"{code}\n    {outcome}" for code, outcome in wrong.items())


def run_capped(snippets, setup=""):
    """For each snippet: "ran", "refused: MESSAGE", or the name and message of another error."""
    root = str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    done = subprocess.run(
        [sys.executable, "-m", "tests.capped"],
        input=json.dumps([setup, snippets]),
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    marked = [line for line in done.stdout.splitlines() if line.startswith("outcome ")]
    assert len(marked) == len(snippets), f"died in {snippets[len(marked)]}\n{done.stderr[-2000:]}"
    return [json.loads(line.removeprefix("outcome ")) for line in marked]


class TooSlow(BaseException):
    pass


def _cli(line):
    from rlweave.cli import main
    from rlweave.framework import RlweaveError

    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            code = main(shlex.split(line))
        except SystemExit as stop:
            code = stop.code
    if code:
        kind = RuntimeError if "Traceback" in errors.getvalue() else RlweaveError
        raise kind(errors.getvalue())


def _too_slow(*_):
    raise TooSlow(f"no answer in {SECONDS} s")


def _outcome(code, names):
    from rlweave.framework import RlweaveError

    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(code, dict(names))
    except RlweaveError as error:
        return f"refused: {error}"
    except (Exception, TooSlow) as error:
        return f"{type(error).__name__}: {error}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "ran"


def _main():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, _too_slow)
    setup, snippets = json.load(sys.stdin)
    names = {"cli": _cli}
    exec(setup, names)
    for code in snippets:
        print("\noutcome", json.dumps(_outcome(code, names)), flush=True)


if __name__ == "__main__":
    _main()
