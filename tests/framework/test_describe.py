from types import SimpleNamespace

from rlweave import OnlineRLContext, Task, every, repeat
from rlweave.framework import profile
from tests.framework.helpers import Resource, declared, fail


def test_describe_draws_the_tree():
    fetch = declared("fetch", writes="train_data.*", reads_after="train_output.priority")
    learn = declared("learn", reads="trajectories|episodes", uses={"policy": Resource()})
    task = Task(OnlineRLContext()).use(repeat(fetch, learn, times=8), fail)
    assert task.describe().splitlines() == [
        "Task(OnlineRLContext)",
        "├─ repeat(times=8)",
        "│  ├─ fetch",
        "│  │      writes train_data",
        "│  │      then reads train_output.priority",
        "│  └─ learn",
        "│         reads trajectories or episodes",
        "│         uses policy",
        "└─ fail",
        "       undeclared",
    ]


def test_the_profile_charges_each_middleware_its_own_time(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(profile, "perf_counter", lambda: clock.now)

    def halves(ctx):
        clock.now += 1
        yield
        clock.now += 2

    def work(ctx):
        clock.now += 10

    task = Task(OnlineRLContext(), profile=True)
    task.use(halves, repeat(work, times=3)).use(every(work, iterations=2))
    task.run(max_iterations=4)
    assert [(t.name, t.depth, t.calls, t.seconds) for t in task.profile.timings] == [
        ("halves", 0, 4, 12),
        ("repeat(times=3)", 0, 4, 120),
        ("work", 1, 12, 120),
        ("every(iterations=2)", 0, 4, 20),
        ("work", 1, 2, 20),
    ]
    assert str(task.profile).splitlines()[2].split()[1:4] == ["4", "120.00", "78.9%"]
    assert task.state_dict()["objects"]["cadence"]["reached"] == 4
