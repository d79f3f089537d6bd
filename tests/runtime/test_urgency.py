"""Tasks that wait for one input start by their priorities."""

from random import Random

from distributed.worker_state_machine import (
    ComputeTaskEvent,
    Execute,
    GatherDepSuccessEvent,
    WorkerState,
)

from graphmgpu.runtime.dask._urgency import start_tasks_by_priority


def test_the_most_urgent_readers_of_an_input_start_first():
    start_tasks_by_priority()
    state, sender = WorkerState(nthreads=2, address="127.0.0.1:1"), "127.0.0.1:2"
    for at in Random(0).sample(range(30), 30):
        reader = {"who_has": {"x": [sender]}, "priority": (at,), "stimulus_id": "sent"}
        state.handle_stimulus(ComputeTaskEvent.dummy(f"reader-{at}", **reader))
    arrival = GatherDepSuccessEvent(worker=sender, total_nbytes=1, data={"x": 1}, stimulus_id="in")
    started = [each.key for each in state.handle_stimulus(arrival) if isinstance(each, Execute)]
    assert started == ["reader-0", "reader-1"]
