"""A stand-in for CUDA's driver. Device memory is files in memory, which other processes can map.

It keeps CUDA's rules on which our code depends. The visible devices are fixed by the first call.
Each thread has a current device. A card has a limited number of peers, over all processes.
"""

import ctypes
import fcntl
import json
import mmap
import os
import threading
from itertools import count
from pathlib import Path
from uuid import UUID

from nvml_helpers import Card

#: Unless a test has described a machine, there is one card with no faults: the simulated GPU.
SIMULATED = "GRAPHMGPU_TEST_MACHINE" not in os.environ
FOLDER = None if SIMULATED else Path(os.environ["GRAPHMGPU_TEST_MACHINE"])
_NOT_INITIALIZED, _NO_CONTEXT, _NOT_FOUND = 3, 201, 500


def _card(slices, capability, **facts):
    slices = slices and tuple(_card(**each) for each in slices)
    return Card(slices=slices, capability=tuple(capability), **facts)


if SIMULATED:
    CARDS, _machine = [Card(f"GPU-{UUID(int=1)}", name="Simulated GPU")], {"order": [0]}
else:
    _machine = json.loads((FOLDER / "machine.json").read_text())
    CARDS = [_card(**each) for each in _machine["cards"]]

visible = None  # the devices by ordinal, once CUDA has been initialized
contexts = set()  # the ordinals on which this process has one
_ids = count(1)
_thread = threading.local()
_blocks = {}  # by address: the memory, its handle, and its file


class Error(RuntimeError):
    def __init__(self, status):
        names = {101: "InvalidDevice", 217: "PeerAccessUnsupported", 711: "TooManyPeers"}
        super().__init__(f"cudaError{names.get(status, 'InvalidValue')}")
        self.status = status


def _listed():
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    cards = CARDS if by_bus else [CARDS[index] for index in _machine["order"]]
    named = [each for card in cards for each in (card, *(card.slices or ()))]
    everything = ",".join(map(str, range(len(cards))))
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(","):
        found = [each for each in named if entry and each.uuid.startswith(entry)]
        if not (found := cards[int(entry) :] if entry.isdecimal() else found):
            return
        yield (found[0].slices or found)[0]


def cuInit(flags):
    global visible
    if visible is None:
        visible = [*_listed()]
        slices = [each for each in visible if each not in CARDS]
        visible = slices[:1] or visible  # a process that has a slice has nothing else
    return 0


def cuDeviceGetCount(found):
    found._obj.value = len(visible or ())
    return _NOT_INITIALIZED if visible is None else 0


def cuDeviceGet(device, ordinal):
    device._obj.value = ordinal
    return 0


def cuDeviceGetUuid_v2(buffer, device):
    buffer.raw = UUID(visible[device.value].uuid[4:]).bytes
    return 0


def cuCtxGetDevice(device):
    device._obj.value = getattr(_thread, "ordinal", 0)
    return _NOT_INITIALIZED if visible is None else 0 if vars(_thread) else _NO_CONTEXT


def cuDevicePrimaryCtxRetain(context, ordinal):
    contexts.add(ordinal)
    return 0


def cuMemGetAddressRange_v2(base, size, address):
    base._obj.value = block_of(address.value) or 0
    return 0 if base._obj.value else _NOT_FOUND


def cuPointerGetAttribute(found, attribute, address):
    """It knows only the id of a buffer, which no later one at that address has."""
    if not (block := _blocks.get(address.value)):
        return _NOT_FOUND
    found._obj.value = int(block[1].split()[2])
    return 0


def get_device():
    cuInit(0)
    return getattr(_thread, "ordinal", 0)


def set_device(ordinal):
    cuInit(0)
    if ordinal >= len(visible):
        raise Error(101)
    _thread.ordinal = ordinal
    contexts.add(ordinal)


def current():
    """As most calls do, this makes a context on the thread's device."""
    set_device(get_device())
    return visible[get_device()]


def _mapped(file, owner):
    memory = mmap.mmap(file.fileno(), 0)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _blocks[base] = memory, f"{owner} /proc/{os.getpid()}/fd/{file.fileno()} {next(_ids)}", file
    return base


def allocate(size):
    file = open(os.memfd_create("device"), "r+b")  # noqa: SIM115
    file.truncate(max(1, size))
    return _mapped(file, current().uuid)


def free(base):
    _blocks.pop(base)[2].close()


def block_of(address):
    blocks = [*_blocks.items()]
    return next((at for at, (memory, *_) in blocks if at <= address < at + len(memory)), None)


def owner_of(address):
    """The UUID of the device whose memory this is, or None for the host's."""
    return (base := block_of(address)) and _blocks[base][1].split()[0]


def handle_of(base):
    return _blocks[base][1].encode()


def fault_between(reader, owner):
    """What a test has planted: "refused", "hangs", "damaged" or nothing."""
    planted = FOLDER and FOLDER / f"fault {reader} {owner}"
    return planted.read_text() if planted and planted.exists() else None


def _connect(reader, owner):
    """A connection is a file, and is never given up."""
    with open(FOLDER / "connecting", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        name = " ".join(("peers", *sorted((reader, owner))))
        names = {name, *(path.name for path in FOLDER.glob("peers *"))}
        if any(sum(card.uuid in each for each in names) > card.peers for card in CARDS):
            raise Error(711)
        (FOLDER / name).touch()


def open_handle(handle):
    (owner, path, _), reader = handle.decode().split(), current().uuid
    if owner not in [each.uuid for each in visible] or fault_between(reader, owner) == "refused":
        raise Error(217)
    if owner != reader:
        _connect(reader, owner)
    return _mapped(open(path, "r+b"), owner)
