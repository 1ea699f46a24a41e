"""Small middleware and objects that the framework's tests share."""

from rlweave import OnlineRLContext, Task
from rlweave.framework import middleware


def run(*steps, iterations=1, ctx=None, profile=False):
    task = Task(ctx or OnlineRLContext(), profile=profile).use(*steps)
    return task.run(max_iterations=iterations)


def mark(log, label):
    return lambda ctx: log.append(label)


def around(log, label):
    def around(ctx):
        log.append(f"{label}(")
        yield
        log.append(f"){label}")

    return around


def advance(field, by):
    @middleware(writes=field)
    def advance(ctx):
        setattr(ctx, field, getattr(ctx, field) + by)

    return advance


def declared(name, **declaration):
    return middleware(name=name, **declaration)(lambda ctx: None)


def fail(ctx):
    raise KeyError("boom")


class Resource:
    def __init__(self):
        self.count = self.closed = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def close(self):
        self.closed += 1
