"""A forked child leaves its parent's cluster alone."""

import sys

import pytest
from cluster_helpers import Program

FORKING = """
import multiprocessing, warnings
import dask
import numpy as np
import graphmgpu as gm

warnings.simplefilter("error", RuntimeWarning)
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
a = np.arange(90000.0).reshape(300, 300)

def product():
    return all((x == a @ a).all() for x in (gm.to_numpy(gm.matmul(a, a)), lazy.compute()))

def child():
    print("computed", product(), flush=True)
    for use in gm.to_numpy, gm.wait, lambda x: x.compute(), lambda x: gm.matmul(x, a):
        try:
            use(kept)
        except RuntimeError as error:
            print(error, flush=True)
    with gm.Cluster(backend="cpu", workers=1, dashboard="off"):
        print("own", product(), flush=True)
    gm.Cluster.close_all()

if __name__ == "__main__":
    forking = multiprocessing.get_context("fork")
    with gm.Cluster(backend="cpu", workers=1, dashboard="off") as cluster:
        lazy, kept = gm.matmul(a, a, tile=150), gm.wait(gm.to_device(a))
        (process := forking.Process(target=child)).start()
        process.join()
        for choice in cluster.client.as_current, lambda: dask.config.set(scheduler=cluster.client):
            with choice(), forking.Pool(1) as pool:
                print("pool", pool.apply(product), flush=True)
        print("parent", product(), (gm.to_numpy(kept) == a).all(), flush=True)
"""


@pytest.mark.host
@pytest.mark.timeout(120)
def test_a_forked_child_computes_as_if_there_were_no_cluster(tmp_path):
    (tmp_path / "program.py").write_text(FORKING)
    with Program(sys.executable, tmp_path / "program.py") as client:
        client.expect("computed True")
        for _ in range(4):
            client.expect("this array was persisted on a cluster of the process that forked")
        for line in "own True", "pool True", "pool True", "parent True True":
            client.expect(line)
        assert (client.wait(), client.errors) == (0, "")
