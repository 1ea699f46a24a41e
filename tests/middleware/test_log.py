import json
import os
import pty
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlweave import Context, OfflineRLContext, OnlineRLContext, Task, every
from rlweave.framework import CheckpointError, ConfigError
from rlweave.middleware import checkpointer, collector, display, evaluator, log, logger
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import scripted


def build(folder, *before, after=(), console=False, **options):
    """Each iteration takes four steps, ends two episodes of return 3, and measures its number."""
    return Task(OnlineRLContext()).use(
        collector(FakePolicy(), scripted([1, 2]), steps=4),
        lambda ctx: ctx.metrics.add("my/number", ctx.iteration + 1),
        *before,
        logger(folder, env_steps=10, console=console, **options),
        *after,
    )


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curve(folder, name="my/number", x="env_step"):
    return [(row[x], row[name]) for row in rows(folder) if name in row]


def board(folder, tag="my/number"):
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


# The first call, each ten steps, and the end; each row has the mean since the one before.
NINE_ITERATIONS = [(4, 1), (12, 2.5), (20, 4.5), (32, 7), (36, 9)]


def test_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "time", SimpleNamespace(perf_counter=count(0, 2).__next__))

    def work(ctx):
        ctx.env_step, ctx.env_episode, ctx.train_iter = 100, 2, 6
        ctx.metrics.add("episode/return", [1, 5])
        ctx.metrics.add("episode/length", [10, 20])
        ctx.metrics.add('odd "name"\n', float("nan"))
        ctx.metrics.add("env_step", -1)

    seen = []
    ctx = run_middleware(work, then=logger(tmp_path, console=False, sinks=[seen.append]))
    assert rows(tmp_path) == [
        {
            **{"iteration": 1, "env_step": 100, "env_episode": 2, "train_iter": 6},
            "speed/env_steps_per_second": 50,
            "speed/episodes_per_second": 1,
            "speed/updates_per_second": 3,
            "episode/return_mean": 3,
            "episode/return_std": 2,
            "episode/return_min": 1,
            "episode/return_max": 5,
            "episode/length": 15,
            'odd "name"\n': None,
            "metrics/env_step": -1,
        }
    ]
    assert [row["episode/length"] for row in seen] == [15]
    assert len(ctx.metrics) == 0


def test_rows_fall_at_counts_in_both_files(tmp_path):
    build(tmp_path).run(max_iterations=9)
    assert curve(tmp_path) == board(tmp_path) == NINE_ITERATIONS
    assert board(tmp_path, "run/env_episode") == [(4, 2), (12, 6), (20, 10), (32, 16), (36, 18)]


def test_an_evaluation_gets_a_row_at_once(tmp_path):
    evaluate = every(evaluator(FakePolicy(), scripted([7]), episodes=1), iterations=2)
    build(tmp_path, evaluate).run(max_iterations=5)
    assert curve(tmp_path, "eval/return_mean") == [(8, 7), (16, 7)]


def test_offline_rows_follow_updates(tmp_path):
    def update(ctx):
        ctx.train_iter += 1
        ctx.metrics.add("my/number", ctx.train_iter)

    steps = update, logger(tmp_path, train_iters=3, console=False)
    Task(OfflineRLContext()).use(*steps).run(max_train_iters=8)
    assert curve(tmp_path, x="train_iter") == board(tmp_path) == [(1, 1), (4, 3), (7, 6), (8, 8)]


def test_in_a_plain_loop(tmp_path):
    ctx, write = Context(), logger(tmp_path)
    for ctx.iteration in range(2):
        ctx.metrics.add("my/number", 5)
        write(ctx)
    assert curve(tmp_path, x="iteration") == [(1, 5), (2, 5)]


def test_going_on_takes_back_the_closing_row(tmp_path):
    task = build(tmp_path)
    task.run(max_iterations=6)
    assert curve(tmp_path)[-1] == (24, 6)
    task.run(max_iterations=9)
    assert curve(tmp_path) == board(tmp_path) == NINE_ITERATIONS


def test_a_resume_rewinds_the_logs_to_the_checkpoint(tmp_path):
    crash = every(lambda ctx: 1 / 0, iterations=6)
    with pytest.raises(ZeroDivisionError):
        build(tmp_path, after=[checkpointer(tmp_path, iterations=4), crash]).run()
    assert curve(tmp_path)[-1] == (20, 4.5)  # from after the checkpoint
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 6, "env_')
    fixed = [checkpointer(tmp_path, iterations=4), every(iterations=6)]
    build(tmp_path, after=fixed).resume(tmp_path).run(max_iterations=9)
    assert curve(tmp_path) == board(tmp_path) == NINE_ITERATIONS


def test_another_runs_folder_is_refused_unless_asked(tmp_path):
    build(tmp_path).run(max_iterations=9)
    with pytest.raises(CheckpointError, match="holds another run"):
        build(tmp_path).run(max_iterations=1)
    assert curve(tmp_path) == NINE_ITERATIONS
    assert "9/9" in text_log(tmp_path)
    build(tmp_path, overwrite=True).run(max_iterations=1)
    assert curve(tmp_path) == board(tmp_path) == [(4, 1)]
    assert "9/9" not in text_log(tmp_path)


def text_log(folder):
    return (folder / "log.txt").read_text()


def test_plain_lines_off_a_terminal(tmp_path, capsys, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def wait(ctx):
        clock.now += 2

    build(tmp_path, wait, console=True).run(max_env_steps=20)
    expected = [
        "4/20 steps  return 3.00",
        "16/20 steps  return 3.00  2.00/s  0:00:02 left",
        "20/20 steps  return 3.00  2.00/s",
    ]
    out, err = capsys.readouterr()
    assert (out, [x.partition("INFO")[2].strip() for x in err.splitlines()]) == ("", expected)
    assert [line.split(" ", 2)[2] for line in text_log(tmp_path).splitlines()] == expected


def test_without_the_console_only_the_file_gets_lines(tmp_path, capsys):
    build(tmp_path).run(max_env_steps=8)
    assert capsys.readouterr() == ("", "")
    assert "8/8 steps" in text_log(tmp_path)


def read_to_the_end(descriptor):
    data = b""
    with suppress(OSError):  # how Linux reports that the other end has closed
        while chunk := os.read(descriptor, 4096):
            data += chunk
    os.close(descriptor)
    return data.decode()


def test_a_bar_on_a_terminal(tmp_path, monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    ours, theirs = pty.openpty()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_to_the_end, ours)
        with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            build(tmp_path, console=True).run(max_env_steps=20)
        shown = reading.result()
    assert "━" * 24 in shown and "20/20 steps  return 3.00" in shown
    assert shown.count("\n") == 1  # redrawn in place
    assert shown.endswith("\x1b[?25h")  # the cursor is back


def test_sinks_are_closed_with_the_task(tmp_path):
    class Sink(list):
        __call__ = list.append

        def close(self):
            self.append("closed")

    with build(tmp_path, sinks=[sink := Sink()]) as task:
        task.run(max_iterations=1)
    assert (sink[0]["env_step"], sink[1:]) == (4, ["closed"])


def test_bad_arguments(tmp_path):
    with pytest.raises(ConfigError, match="list of callables"):
        logger(tmp_path, sinks=print)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="cannot write to"):
        run_middleware(logger(tmp_path / "file"))
