"""The example notebook, in a real kernel."""

import re
from pathlib import Path

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "inventory.ipynb"
# Jupyter interrupts a cell by SIGINT.
INTERRUPTED = """
import os, signal
def interrupt(ctx):
    os.kill(os.getpid(), signal.SIGINT)
rlweave.train("ppo", **settings, run_dir="cut", edit=lambda task: task.use(interrupt))
"""


def test_the_notebook_runs_shows_its_progress_and_survives_an_interruption(tmp_path):
    notebook, new = nbformat.read(NOTEBOOK, 4), nbformat.v4.new_code_cell
    twice = new("rlweave.train('ppo', env=Inventory, max_env_steps=1)")
    notebook.cells += [new(INTERRUPTED, metadata={"tags": ["raises-exception"]})]
    notebook.cells += [new("print('steps', rlweave.open_run('cut').metrics()['env_step'].max())")]
    notebook.cells += [twice, new(twice.source)]
    kernel = AsyncKernelManager(transport="ipc", ip=str(tmp_path / "k"))
    client = NotebookClient(notebook, km=kernel, resources={"metadata": {"path": tmp_path}})
    client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(x.get("text", "") + x.get("data", {}).get("text/plain", "") for x in outputs)
    shown = [output["data"] for output in outputs if "data" in output]
    assert float(re.search(r"mean profit: (\S+)", text)[1]) > 120  # random orders earn 45
    assert sum('<progress value="16384"' in x.get("text/html", "") for x in shown) == 2
    assert sum("image/png" in x for x in shown) == 1
    assert [output["ename"] for output in outputs if "ename" in output] == ["KeyboardInterrupt"]
    assert "steps 1024" in text and "Run('runs/ppo-Inventory-seed0-4')" in text
    assert "action: int64 [batch]" in text and (tmp_path / "policy.onnx").is_file()
