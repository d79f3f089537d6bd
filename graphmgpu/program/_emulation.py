"""What a block product costs if it is emulated on INT8 tensor cores, and where that pays."""

from collections import Counter
from typing import NamedTuple

from graphmgpu.program._dtypes import Arithmetic, DType

#: A product of residues is padded to multiples of these in its sides and in its inner length.
SIDE_UNIT, DEPTH_UNIT = 256, 128
#: No product with a shorter side or inner length is worth converting.
SHORTEST = 512
#: Below this, a product is too short on any GPU to repay compiling the kernels and measuring.
_FEWEST_FLOPS = 2**34
#: A real product takes about so many bytes of workspace for each entry of its operands.
CONVERTED_BYTES = 32

#: What became of a product's flops. The guard has more reasons against emulation.
EMULATED = "emulated"
SLOWER = "emulation would be slower"
NO_ROOM = "there was no room to convert the operands"

_LAUNCH_SECONDS = 2e-4  # to start a block's kernels
#: The host takes about so long over a block, however soon the device is done with it.
_HOST_SECONDS = 1e-3
#: Storing a tile of a product takes as long as so much more depth. Strassen's scheme stores more.
_ENDING_DEPTH = 384
_LEAST_GAIN = 1.1  # an estimate is not trusted more closely than this
_LARGE_SIDE = 8192  # of the blocks of a job that is worth several GPUs


def padded(extent: int, unit: int) -> int:
    return -(-extent // unit) * unit


def products_per_modulus(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def usual_moduli(dtype: DType) -> int:
    """The number of moduli that the guard asks for if the data is normally distributed. Complex
    products have smaller moduli, and need more of them for as many bits.
    """
    return {"f": 7, "F": 8, "d": 14, "D": 15}[dtype.char]


def most_moduli(dtype: DType) -> int:
    """The most moduli that a GPU uses, and leaves room for."""
    return {"f": 12, "F": 13, "d": 20, "D": 22}[dtype.char]


def may_pay(m: int, n: int, k: int) -> bool:
    """Whether a product is large enough for emulation to be faster on some GPU."""
    return min(m, n, k) >= SHORTEST and 2 * m * n * k >= _FEWEST_FLOPS


def guard_spacing(k: int) -> int:
    """The guard bounds |A| |B| from below by summing one in so many of its `k` terms."""
    return 4 if k >= 2048 else 1


def _residues(m: int, n: int, k: int, dtype: DType, moduli: int) -> int:
    """The number of residues in a block product's operands and result."""
    return ((m + n) * k + m * n) * moduli * products_per_modulus(dtype)


def summary(flops: Counter[str], total: int) -> str:
    """What was emulated of a job's `total` flops, and why the rest was not."""
    others = flops + Counter(
        {"the work was no product of two float matrices": total - flops.total()}
    )
    emulated = others.pop(EMULATED, 0)
    rest = "; ".join(f"{n / total:.0%} as {reason}" for reason, n in others.most_common())
    return f"Emulated: {emulated / total:.0%} of the flops." + f" Native: {rest}." * bool(rest)


class Prices(NamedTuple):
    """Times of a block product, in units of the time that one more modulus takes. With the
    defaults, as little as possible runs natively, whatever that costs.
    """

    native: float = 1e9  # of the whole block
    repair: float = 0  # of reading a whole operand for some native rows or columns, however few


class Speeds(NamedTuple):
    """What one device does in a second."""

    native: float  # real flops in large products of one precision
    int8: float  # operations in large products of 8-bit integers
    memory: float  # bytes read and written
    #: Residues that it makes or joins. That takes float64 instructions, even for float32 operands.
    #: It is 0 on a card that runs those while it waits for its memory.
    conversion: float = 0

    def native_seconds(self, m: int, n: int, k: int, dtype: DType) -> float:
        return (8 if dtype.kind == "c" else 2) * m * n * k / self.native

    def emulated_seconds(
        self, m: int, n: int, k: int, dtype: DType, moduli: int, levels: int = 0
    ) -> float:
        """An operand is read for its norms, for its residues, and in part for the guard. Each level
        of Strassen's scheme takes 7/8 of the products, and 7/4 of the residues.
        """
        sampled, growth = 1 / guard_spacing(k), (7 / 4) ** levels
        # A complex guard multiplies the absolute values, and each pair of parts.
        guards, planes = sampled * (5 if dtype.kind == "c" else 1), products_per_modulus(dtype)
        m, n = (padded(side, SIDE_UNIT << levels) for side in (m, n))
        k, stored = padded(k, DEPTH_UNIT << levels), moduli * planes * growth + guards
        moved = (m + n) * k * ((2 + sampled) * dtype.itemsize + stored)
        moved += 2 * m * n * (dtype.itemsize + stored)
        residues = growth * _residues(m, n, k, dtype, moduli)
        converting = residues / self.conversion if self.conversion else 0
        depth = (k + _ENDING_DEPTH * ((1 << levels) - 1)) * (7 / 8) ** levels
        multiplying = 2 * m * n * (moduli * planes * depth + guards * k) / self.int8
        return multiplying + moved / self.memory + converting + _LAUNCH_SECONDS

    def fitted(self, side: int, dtype: DType, seconds: float) -> "Speeds":
        """These speeds, with the rate of conversion that explains a square product's time."""
        block = side, side, side, dtype, usual_moduli(dtype)
        rest = seconds - self._replace(conversion=0).emulated_seconds(*block)
        return self._replace(conversion=_residues(*block) / rest if rest > 0 else 0)

    def gain(self, dtype: DType, arithmetic: Arithmetic) -> float:
        """The rate that large products reach, as a multiple of the native one."""
        block = _LARGE_SIDE, _LARGE_SIDE, _LARGE_SIDE, dtype
        if arithmetic == "native" or not (arithmetic == "emulated" or self.emulation_pays(*block)):
            return 1
        return self.native_seconds(*block) / self.emulated_seconds(*block, usual_moduli(dtype))

    def emulation_pays(self, m: int, n: int, k: int, dtype: DType, upper: bool = False) -> bool:
        """A triangle is made in thin bands, which gain as little as a square of half its side."""
        m, n = (m // 2, n // 2) if upper else (m, n)
        emulated = self.emulated_seconds(m, n, k, dtype, usual_moduli(dtype))
        gain = self.native_seconds(m, n, k, dtype) / max(emulated, _HOST_SECONDS)
        return min(m, n, k) >= SHORTEST and gain >= _LEAST_GAIN

    def prices(self, m: int, n: int, k: int, dtype: DType) -> Prices:
        none, one = (self.emulated_seconds(m, n, k, dtype, count) for count in (0, 1))
        repair = 2 * max(m, n) * k * dtype.itemsize / self.memory + 2 * _LAUNCH_SECONDS
        return Prices(self.native_seconds(m, n, k, dtype) / (one - none), repair / (one - none))
