from functools import partial

import pytest
import torch
from torch.testing import assert_close

from rlweave.policies.accel import products
from rlweave.policies.accel.compiling import CompiledUpdate
from rlweave.policies.accel.replaying import Replay


@pytest.fixture(autouse=True, params=["shortcut", "guards"])
def each_path(request, monkeypatch):
    if request.param == "guards":
        monkeypatch.setattr("rlweave.policies.accel.compiling.watch_reads", lambda *_, **__: None)


@pytest.fixture
def recordings(monkeypatch):
    """The `Replay` of each time that one recorded."""
    seen, record = [], Replay._record
    monkeypatch.setattr(Replay, "_record", lambda self, x: (seen.append(self), record(self, x)))
    return seen


def summing():
    """An update that adds x·weight to a total."""
    weight, total = torch.eye(4) * 2, torch.zeros(4, 4)

    def update(batch):
        total.add_(batch["x"] @ weight)
        return {"sum": total.sum()}

    return CompiledUpdate(update, torch.device("cpu")), weight, total


def test_earlier_batches_and_outputs_stay_as_they_were(recordings):
    update, _, _ = summing()
    batches = [torch.full((4, 4), float(k)) for k in range(1, 6)]
    outputs = [update({"x": x}) for x in batches]
    assert [output["sum"].item() for output in outputs] == [32, 96, 192, 320, 480]
    assert [x.unique().item() for x in batches] == [1, 2, 3, 4, 5]
    assert len(recordings) == 2  # the second gave the batch a buffer of its own


@pytest.mark.parametrize("has_own_products", [False, True])
def test_tensors_may_be_edited_or_given_new_memory(has_own_products, monkeypatch):
    if not has_own_products:
        monkeypatch.setattr(products, "_LANES", {})
    update, weight, total = summing()
    batch = {"x": torch.ones(4, 4)}
    assert update(batch)["sum"] == 32
    batch["x"].fill_(2)
    assert update(batch)["sum"] == 96
    for scale in (1.0, 3.0):
        weight.data, total.data = torch.eye(4) * scale, torch.zeros(4, 4)
        assert update(batch)["sum"] == total.sum() == 32 * scale
    weight.zero_()
    assert update(batch)["sum"] == 96


def test_a_batch_that_the_update_edits_is_edited_where_it_lies():
    def update(batch):
        batch["edited"].add_(batch["spread"])
        return {"sum": batch["edited"].sum()}

    compiled = CompiledUpdate(update, torch.device("cpu"))
    for k in range(1, 4):
        batch = {"edited": torch.ones(3), "spread": (torch.arange(6.0) * k)[::2]}
        assert compiled(batch)["sum"] == 3 + 6 * k
        assert batch["edited"].tolist() == [1, 1 + 2 * k, 1 + 4 * k]


def test_a_graph_that_calls_back_into_torch_is_run_whole(recordings):
    weight = torch.eye(2, requires_grad=True)

    def update(batch):
        return {"top": (batch["x"] @ weight).detach().topk(2, largest=False).values}

    compiled = CompiledUpdate(update, torch.device("cpu"))
    for k in range(1, 4):
        assert compiled({"x": torch.tensor([[k, -k], [0.0, k]])})["top"].tolist() == [
            [-k, k],
            [0, k],
        ]
    assert not recordings and not compiled.is_eager


def test_an_update_that_returns_nothing_runs_once_a_call(recordings):
    total = torch.zeros(3, 2)

    def update(batch):
        total.add_(batch["column"].unsqueeze(1) * batch["expanded"])
        return {}

    compiled = CompiledUpdate(update, torch.device("cpu"))
    for k in range(1, 5):
        column = torch.arange(6.0).view(3, 2)[:, 1]
        assert compiled({"column": column, "expanded": torch.tensor([k, -1.0]).expand(3, 2)}) == {}
    assert total.tolist() == [[10, -4], [30, -12], [50, -20]]
    assert len(recordings) == 2


def test_dropout_batched_products_and_threaded_scatters_are_replayed_afresh(recordings, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    weight = torch.ones(2, 40, 3, requires_grad=True)

    def update(batch):
        chosen = (batch["x"] @ weight).gather(2, batch["choice"])
        (grad,) = torch.autograd.grad(chosen.sum(), weight)
        return {"grad": grad, "kept": torch.dropout(torch.ones(1000), 0.5, train=True)}

    compiled, kept = CompiledUpdate(update, torch.device("cpu")), set()
    for k in range(3):
        output = compiled({"x": torch.ones(2, 5, 40), "choice": torch.full((2, 5, 1), k)})
        assert torch.equal(output["grad"], 5 * torch.eye(3)[k].expand(2, 40, 3))
        kept.add(tuple(output["kept"].tolist()))
    assert len(kept) == 3
    assert recordings[-1].is_replayable


def test_kernels_run_in_order_and_their_errors_reach_python():
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]])

    def update(batch):
        first = (batch["x"] + 1) @ weight
        return {"y": ((first * 2) @ weight).gather(1, batch["column"])}

    compiled, x = CompiledUpdate(update, torch.device("cpu")), torch.zeros(2, 2)
    for k in (1, 2, 3):
        output = compiled({"x": x + k - 1, "column": torch.tensor([[0], [1]])})
        assert output["y"].tolist() == [[44 * k], [64 * k]]
    with pytest.raises(RuntimeError, match="index out of bounds"):
        compiled({"x": x, "column": torch.tensor([[0], [2]])})
    assert compiled({"x": x, "column": torch.tensor([[1], [0]])})["y"].tolist() == [[64], [44]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_results_keep_their_type_and_layout(dtype, recordings):
    def update(batch):
        outer = torch.addmm(batch["x"], batch["x"][:, None], batch["x"][None] * 2)
        return {"turned": outer.t().to(dtype), "first": outer[0, 0].to(dtype)}

    compiled = CompiledUpdate(update, torch.device("cpu"))
    batches = [{"x": torch.tensor([0.0, 1.0, k])} for k in range(3)]
    assert_close([*map(compiled, batches)], [*map(update, batches)], check_stride=True)
