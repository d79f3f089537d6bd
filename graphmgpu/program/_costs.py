"""What a task computes, copies and allocates, read from the same steps that it runs."""

from collections import Counter
from collections.abc import Iterator
from math import ceil, prod

from graphmgpu.program import _steps
from graphmgpu.program._blocking import Extents, best_block, seconds_in
from graphmgpu.program._dtypes import DType, accumulator_dtype
from graphmgpu.program._emulation import EMULATED, NO_ROOM, SIDE_UNIT, SLOWER, Speeds
from graphmgpu.program._hardware import Hardware
from graphmgpu.program._matrix import Block
from graphmgpu.program._steps import Builtin, Call, Form, Gemm, Getrf, Potrf, Step, Trsm
from graphmgpu.program._work import Work
from graphmgpu.program.passes._grouping import TileTask
from graphmgpu.program.tiling._edges import Staging, task_bytes

#: Seconds for which each row of such a step waits for the row before it.
_ROW_SECONDS: dict[type, float] = {Trsm: 0.15e-6, Potrf: 0.5e-6, Getrf: 5e-6}
_LONG_ROW = 2**15  # bytes; the bus carries a panel of shorter rows far below its rate
_KERNEL_GAP = 10e-6  # seconds
_EMULATION_CAVEAT = (
    "An emulated product needs data that passes the guard. The devices' rate is their native one."
)
_LU_CAVEAT = "The model of LU is rough, and has not been compared with measurements."


class Costs:
    """Its methods fill in a task's `Work`, whose rank is already set."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._cuda = hardware, hardware.machine.cuda
        #: Remarks on what could be predicted only roughly, or not at all.
        self.caveats: dict[str, None] = {}
        self.emulation = Counter[str]()  # flops, as a product engine counts them

    def of_tile_task(self, work: Work, task: TileTask) -> None:
        form, staging, shape = task.form, task.staging, task.target.shape
        wide = accumulator_dtype(form.dtype) if task.steps or task.sums else form.dtype
        size, item = prod(shape) * wide.itemsize, (form.dtype if self._cuda else wide).itemsize
        self._result(work, form if task.final else Form(shape, wide, on_device=True), size)
        solves = sum(isinstance(step, Trsm) for step in task.steps)
        if task.start:
            entries = prod(shape) // max(1, shape[-2]) * len(task.start.rows)
            self._read(work, task.start.a, entries * wide.itemsize)
            work.head = work.upload // (1 + solves if staging.streamed else 1)

        work.device_bytes += size * len(task.sums)
        touched, kernels, emulated = 3 * size * len(task.sums), len(task.sums), 0.0
        for step in task.steps if size else ():
            entries, launches = self._step(work, step, shape, staging, item)
            touched, kernels = touched + item * entries, kernels + launches
            emulated += self._emulate(work, task, step)
            if isinstance(step, Gemm | Trsm | Potrf | Getrf):
                work.workspace = staging.workspace
        work.flops *= 4 if wide.kind == "c" else 1
        self._kernels(work, form.dtype, touched, kernels, emulated)

        # Staging buffers count even if the operands need none, so that the peak is a bound.
        tallest = max((len(step.rows) for step in task.steps), default=0)
        reach, row = min(tallest, staging.reach), staging.depth * item
        staged = task_bytes(shape, staging._replace(reach=reach), item) - prod(shape) * item
        work.buffers += staged + self._cuda * shape[-2] * item * bool(task.steps)
        work.head += prod(shape[:-2]) * row * (reach + shape[-1])
        if staging.streamed:
            depth = sum(step.depth for step in task.steps if isinstance(step, Gemm))
            work.bus_share = 0.9 if row >= _LONG_ROW else 0.67
            work.tail = reach / max(1, shape[-2])
            work.early = 0.9 if solves > 1 else min(1, staging.depth / max(1, depth))

    def _step(
        self, work: Work, step: Step, shape: tuple[int, ...], staging: Staging, item: int
    ) -> tuple[int, int]:
        """Returns the entries that its kernels touch, and the number of those kernels."""
        height, across = len(step.rows), prod(shape[:-2]) * shape[-1]
        work.flops += _steps.flops_of(step, shape)
        in_series = min(height, shape[-1]) if isinstance(step, Getrf) else height
        work.kernel_seconds += in_series * _ROW_SECONDS.get(type(step), 0)
        if isinstance(step, Gemm):
            left, reach = prod(step.a.shape[:-1]) * step.depth, min(height, staging.reach)
            uploaded = self._read(work, step.a, left * item)
            if isinstance(step.b, Block):
                right = prod(step.b.shape[:-2]) * step.depth * shape[-1]
                uploaded |= self._read(work, step.b, right * item)
            panels = ceil(step.depth / staging.depth) * ceil(height / reach)
            kernels = panels if uploaded else len(step.tiles)
            return left + step.depth * across + 2 * kernels * across * reach, kernels
        if isinstance(step, Trsm):
            # Only the panels of the named triangle are copied.
            full, rest = divmod(height, thickness := min(staging.depth, staging.reach))
            copied = (height**2 + full * thickness**2 + rest**2) // 2
            self._read(work, step.a, copied * item)
            return copied, 0
        if isinstance(step, Getrf):
            self.caveats[_LU_CAVEAT] = None
        if isinstance(step, _steps.RequireNonzero):
            return 0, 0
        blocks = [read for read in _steps.reads_of(step) if isinstance(read, Block)]
        for block in blocks:
            self._read(work, block, prod(block.shape) * item)
        return 2 * height * across * len(blocks), 1

    def _emulate(self, work: Work, task: TileTask, step: Step) -> float:
        """Count the time of a step's emulated products. Returns their flops."""
        rates, dtype = self._hardware.workers[work.rank].rates, task.form.dtype
        if not rates.int8 or task.arithmetic == "native" or dtype.char not in "fdFD":
            return 0
        native = rates.double if dtype.char in "dD" else rates.single
        speeds = Speeds(native, rates.int8, rates.memory, rates.conversion)
        before, upper = self.emulation[EMULATED], isinstance(step, Gemm) and step.upper
        always, room = task.arithmetic == "emulated", task.staging.engine_bytes
        for count, whole in _products(task, step):
            (m, n, k, _), way = whole, SLOWER
            if always or speeds.emulation_pays(m, n, k, dtype, upper):
                block = best_block(whole, dtype, room, None if always else speeds, upper)
                way = EMULATED if block else NO_ROOM
                if block:
                    work.kernel_seconds += count * seconds_in(block, whole, dtype, speeds, upper)
                    self.caveats[_EMULATION_CAVEAT] = None
            flops = count * m * n * k * (8 if dtype.kind == "c" else 2)
            self.emulation[way] += int(flops / (1 + upper))
        return self.emulation[EMULATED] - before

    def of_call(self, work: Work, call: Call, from_host: int) -> None:
        """`from_host` is the bytes of those inputs that are in host memory and are no blocks."""
        form, effort = call.forms[0] if call.forms else None, call.effort
        work.peeks = effort is None and bool(call.arguments)
        if form is None:
            return
        size = sum(prod(each.shape) * each.dtype.itemsize for each in call.forms)
        if effort is None:
            work.itemsize, work.on_device = form.dtype.itemsize, self._cuda and form.on_device
            work.size = size * (form.out is None and call.kernel is not Builtin.ZEROS)
            return
        self._result(work, form, size)
        work.flops, work.tail = effort.flops, effort.tail
        work.buffers, work.workspace = work.buffers + effort.scratch, effort.workspace
        work.upload = self._cuda * (effort.upload + from_host)
        for block in call.arguments:
            self._read(work, block, prod(block.shape) * block.matrix.itemsize)
        if effort.touched:
            work.head = work.upload
            self._kernels(work, form.dtype, effort.touched, 1)
        if effort.caveat:
            self.caveats[effort.caveat] = None

    def _read(self, work: Work, block: Block, size: int) -> bool:
        """Count so many bytes of a block. Returns whether they are uploaded."""
        uploaded = self._cuda and not block.matrix.on_device
        work.upload += size * uploaded
        work.device_bytes += size * (not uploaded)
        return uploaded

    def _result(self, work: Work, form: Form, buffer: int) -> None:
        """`buffer` is the bytes in which the result is made."""
        work.uses_device, work.itemsize = True, form.dtype.itemsize
        work.on_device = self._cuda and form.on_device and form.out is None
        work.size = 0 if form.out else prod(form.shape) * form.dtype.itemsize
        if form.out or (self._cuda and not form.on_device):
            work.download = buffer
        if not self._cuda:
            work.buffers += buffer + (work.size if work.size != buffer else 0)
        elif not work.on_device or work.size != buffer:
            work.buffers += buffer

    def _kernels(
        self, work: Work, dtype: DType, touched: float, count: int, emulated: float = 0
    ) -> None:
        """Count the kernels' time, less that of the `emulated` flops, which is counted already."""
        rates = self._hardware.workers[work.rank].rates
        if work.flops and dtype.char not in "fdFD":
            self.caveats["float16 and integers are timed at the rate of float32."] = None
        rate = rates.double if dtype.char in "dD" else rates.single
        native = max(0, work.flops - emulated)
        work.kernel_seconds += max(native / rate, touched / rates.memory) + count * _KERNEL_GAP
        work.launches += count


def _products(task: TileTask, step: Step) -> Iterator[tuple[float, Extents]]:
    """The products that a step hands to the engine, and how many of each."""
    shape, staging, m = task.target.shape, task.staging, len(step.rows)
    if len(shape) != 2 or not m:
        return
    if isinstance(step, Gemm) and step.depth:
        operands = step.a, step.b if isinstance(step.b, Block) else step.a
        rows = m if step.a.matrix.on_device else min(m, staging.reach)
        depth = ceil(step.depth / len(step.tiles))
        depth = depth if all(x.matrix.on_device for x in operands) else min(depth, staging.depth)
        yield m / rows * step.depth / depth, Extents(rows, shape[1], depth)
    elif isinstance(step, Trsm):
        half = m // 2
        while half >= SIDE_UNIT:
            yield m // (2 * half), Extents(half, shape[1], half)
            half //= 2
    elif isinstance(step, Getrf):
        width = min(m - 1, shape[1])
        half = width // 2
        while half >= SIDE_UNIT:  # on average, half of the columns lie before an update
            yield width // (2 * half), Extents(m - 1 - width // 2, half, half)
            half //= 2
