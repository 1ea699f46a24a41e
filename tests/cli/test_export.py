import shutil
import sys
from pathlib import Path

from rlweave import load_policy
from rlweave.framework.files import write_file
from tests.policies.test_export import session_of


def test_export_writes_the_chosen_policy_quietly(cli, trained):
    shutil.copytree(trained, "run")
    best = load_policy("run")
    best.actor[-1].bias.data[1] = 1e3
    write_file(Path("run/policies/best.pt"), "policy", best.snapshot())
    result = cli("export", "run", "--best")
    assert result.out.splitlines() == [
        "wrote run/policy-best.onnx",
        "  input  obs: float32 [batch, 4]",
        "  output action: int64 [batch]",
    ]
    assert not result.err
    rows = [[0.0, x, 0.0, x] for x in (-2, -1, 1, 2)]
    assert session_of("run/policy-best.onnx").run(None, {"obs": rows})[0].tolist() == [1] * 4


def test_bad_input(cli, trained, monkeypatch):
    assert "there is no policy" in cli("export", "nowhere", code=1).err
    assert "ends in .onnx" in cli("export", trained, "--output", "a.pt", code=2).err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install "rlweave[onnx]"' in cli("export", trained, "--output", "a.onnx", code=1).err
    assert not list(Path().iterdir())
