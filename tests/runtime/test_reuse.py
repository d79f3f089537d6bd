"""A factorization takes the place of an operand that nothing else needs."""

import numpy as np
import pytest
import scipy.linalg
from distributed import SchedulerPlugin
from helpers import cluster_of, positive, random

import graphmgpu as gm

N, TILE = 768, 64
A, B = positive(N), random((N, 2))


class Peak(SchedulerPlugin):
    """The most bytes of results that the workers have held together."""

    name, most = "peak", 0

    def start(self, scheduler):
        self.scheduler = scheduler

    def transition(self, *_, **__):
        self.most = max(self.most, sum(worker.nbytes for worker in self.scheduler.workers.values()))


def matrices_held(client, x):
    client.register_plugin(Peak())
    result = gm.to_numpy(gm.wait(x))
    most = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.plugins["peak"].most)
    client.unregister_scheduler_plugin("peak")
    return result, most / A.nbytes


def lazy_matrix():
    return gm.to_device(A / 2, tile=TILE) * 2


JOBS = {
    "cholesky": (lambda a: gm.cholesky(a, tile=TILE), scipy.linalg.cholesky(A), 0.8),
    "lu": (lambda a: gm.lu_factor(a, tile=TILE)[0], scipy.linalg.lu_factor(A)[0], 1.5),
    "solve": (lambda a: gm.solve(a, B, tile=TILE), np.linalg.solve(A, B), 1.5),
}


@pytest.fixture(scope="module")
def lone_worker():
    with cluster_of("cpu", 1, A.nbytes) as cluster:
        yield cluster.client


@pytest.mark.parametrize(("job", "expected", "most"), JOBS.values(), ids=JOBS)
@pytest.mark.host
def test_a_lazy_operand_is_freed_tile_by_tile_and_a_kept_one_stays(
    lone_worker, job, expected, most
):
    result, held = matrices_held(lone_worker, job(lazy_matrix()))
    np.testing.assert_allclose(result, expected, atol=1e-10)
    assert 0.5 < held < most
    kept = gm.wait(lazy_matrix())
    gm.wait(job(kept))
    np.testing.assert_array_equal(gm.to_numpy(kept), A)
