"""A real notebook kernel, driven as Jupyter drives it."""

import re

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.host

FIRST_CELL = """
import os, time
import numpy as np, graphmgpu as gm

gm.Cluster.close_all()
cluster = gm.Cluster(backend="cpu", workers=1)

def after(flag):
    def held(tile):
        while not os.path.exists(flag):
            time.sleep(0.02)
        return tile
    x = gm.matmul(np.ones((8, 8)), np.ones((8, 8)), tile=4)
    return gm.asarray(x.map_blocks(held, meta=np.empty((0, 0))))

cluster
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    manager, client = start_new_kernel(cwd=tmp_path)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel()


def run(client, code, on_progress=None):
    """The cell's outputs, by their kind. `on_progress` is called at the first bar with a value."""
    outputs, waiting = {"bars": []}, [on_progress] if on_progress else []

    def take(message):
        kind, content = message["msg_type"], message["content"]
        if kind == "update_display_data":
            outputs["bars"].append(content["data"]["text/html"])
            if waiting and "<progress value=" in outputs["bars"][-1]:
                waiting.pop()()
        else:
            outputs[kind] = content

    client.execute_interactive(code, output_hook=take, stop_on_error=False, timeout=60)
    return outputs


def test_progress_reprs_an_interrupt_and_the_first_cell_again(kernel, tmp_path):
    manager, client = kernel
    shown = run(client, FIRST_CELL)["execute_result"]["data"]
    assert shown["text/plain"].startswith("<graphmgpu.Cluster: 1 worker on the CPU, dashboard at")
    assert re.search(r'<a href="http://127\.0\.0\.1:\d+/status"', shown["text/html"])

    cell = run(client, "x = gm.wait(after('a')); x", (tmp_path / "a").touch)
    assert any(re.match(r"computing <progress value=.* \d+%, .* left", x) for x in cell["bars"])
    assert cell["bars"][-1] == ""
    for form in "text/plain", "text/html":
        assert "512 B in 4 tiles, kept on the host" in cell["execute_result"]["data"][form]

    cell = run(client, "float(after('b').sum())", manager.interrupt_kernel)
    assert (cell["error"]["ename"], cell["bars"][-1]) == ("KeyboardInterrupt", "")
    (tmp_path / "b").touch()
    assert run(client, "float(x.sum())")["execute_result"]["data"]["text/plain"] == "512.0"

    cell = run(client, FIRST_CELL)
    assert not {"error", "stream"} & cell.keys()
    assert "lost with its cluster" in run(client, "x")["execute_result"]["data"]["text/html"]
    cell = run(client, "total = float(after('a').sum()); cluster.close(); total")
    assert cell["execute_result"]["data"]["text/plain"] == "512.0"
