"""On hard matrices, every solver and decomposition is within ten times LAPACK's error or eight
epsilons, or gives an error or a warning. `hard_matrices` makes the problems.

GRAPHMGPU_TEST_HARD is the number of problems for each job, and GRAPHMGPU_TEST_SEED the first seed.
"""

import os

import pytest
from hard_matrices import JOBS, TALL_JOBS, outcome_of

from graphmgpu.backends._discovery import usable_gpu

FIRST = int(os.environ.get("GRAPHMGPU_TEST_SEED", 0))
#: Sparse matrices and stacks are never emulated, and a GPU's SVD takes too long for many. Its
#: eighth problem is the first that an H100 emulates.
LARGE = {job: 26 for job in JOBS if job not in ("sparse_solve", "stack", "svd")} | {"svd": 8}


def outcomes(job, size, arithmetic, count):
    seeds = range(FIRST, FIRST + int(os.environ.get("GRAPHMGPU_TEST_HARD", count)))
    offset = 10**6 * (arithmetic == "emulated")
    found = [outcome_of(job, seed + offset, size, arithmetic) for seed in seeds]
    wrong = [str(each) for each in found if not (each.is_accurate or each.excuse)]
    assert not wrong, "\n".join(wrong)
    excused = [str(each) for each in found if not each.is_accurate]
    assert len(excused) <= max(2, len(found) // 4), "\n".join(excused)
    return found


@pytest.mark.parametrize("arithmetic", ["native", "emulated"])
@pytest.mark.parametrize("job", JOBS)
def test_small_problems(job, arithmetic):
    outcomes(job, "small", arithmetic, 10 if usable_gpu() else 3)


@pytest.mark.parametrize("job", TALL_JOBS)
@pytest.mark.only_on_workers(3)
def test_sums_over_several_workers(where, job):
    if where.workers != 3:
        pytest.skip("is about one cluster of each backend")
    outcomes(job, "small", "auto", 2)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["native", "emulated"])
@pytest.mark.parametrize("job", JOBS)
def test_medium_problems(job, arithmetic):
    outcomes(job, "medium", arithmetic, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("job", LARGE)
def test_problems_that_are_large_enough_to_emulate(job):
    import cupy

    try:
        found = outcomes(job, "large", "auto", LARGE[job])
    finally:
        cupy.get_default_memory_pool().free_all_blocks()
    assert any(each.emulated for each in found)
