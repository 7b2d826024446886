"""Compiles the kernels in tests/kernels, which are written in tile IR, and launches them."""

import ctypes
import dataclasses
import re
import subprocess

import numpy as np
from library import BUILD, ROOT
from probes import driver, result_of

#: The driver's numbers for what these launches use.
MAP_TYPES = {2: 1, 4: 2}
SWIZZLE_NONE, SWIZZLE_128_BYTES, PROMOTE_128_BYTES = 0, 3, 2
MOST_DYNAMIC_SHARED_BYTES, PROCESSOR_COUNT = 8, 16
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    threads: int
    shared_bytes: int


def source_of(name):
    return (ROOT / "tests" / "kernels" / f"{name}.mlir").read_text()


def name_of(text):
    return re.search(r"gpu\.func @(\w+)", text)[1]


def as_module(text, target, shared_limit=None):
    """The kernel inside a module with a target and a plan, as `recurc compile` takes it."""
    parameters = re.findall(r"%(\w+):", re.search(r"gpu\.func @\w+\(([^)]*)\)", text)[1])
    # These tests launch the kernel themselves, so only the kind of each argument matters.
    arguments = ", ".join(
        f'#plan.tensor_map<"{x}", ["K"], [64], swizzle 128>'
        if x.endswith("_map")
        else f'#plan.size<"{x}">'
        for x in parameters
    )
    attributes = f'recurc.target = "{target}", recurc.level = "tile"'
    if shared_limit is not None:
        attributes += f", recurc.shared_memory_limit = {shared_limit}"
    launch = f"plan.kernel @{name_of(text)} grid [1] [{arguments}]"
    plan = f'plan.program whole {{ plan.stage "a test" {{ plan.variant {{ {launch} }} }} }}'
    header = f"module attributes {{{attributes}}} {{ {plan} gpu.module"
    return text.replace("gpu.module", header, 1) + "}"


def compile_kernel(text, target, folder, is_cramped=False):
    """If `is_cramped`, the kernel gets the least shared memory that it can do with."""
    path = folder / f"{name_of(text)}.mlir"

    def emit(level, shared_limit):
        path.write_text(as_module(text, target, shared_limit))
        command = [BUILD / "bin" / "recurc", "compile", path, "--target", target, "--emit", level]
        return subprocess.run([*command, "-o", "-"], capture_output=True, text=True)

    def find(pattern, printed):
        assert re.search(pattern, printed), printed
        return int(re.search(pattern, printed)[1])

    limit = find(r"needs (\d+) bytes", emit("tile", 1).stderr) if is_cramped else None
    tiles = emit("tile", limit)
    threads = find(r"known_block_size = array<i32: (\d+)", tiles.stderr + tiles.stdout)
    ptx = emit("ptx", limit)
    assert ptx.returncode == 0, ptx.stderr
    return Kernel(name_of(text), ptx.stdout, threads, find(r"shared_bytes = (\d+)", tiles.stdout))


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: tuple
    dtype: np.dtype


class Gpu:
    """The first GPU, as a context manager that frees what was allocated through it."""

    def __enter__(self):
        driver("cuInit", 0)
        driver("cuCtxPushCurrent_v2", result_of("cuDevicePrimaryCtxRetain", 0))
        self.allocations, self.libraries, self.maps = [], [], []
        return self

    def __exit__(self, *error):
        for address in self.allocations:
            driver("cuMemFree_v2", address)
        for library in self.libraries:
            driver("cuLibraryUnload", library)
        driver("cuCtxPopCurrent_v2", None)

    def processors(self):
        count = ctypes.c_int()
        driver("cuDeviceGetAttribute", ctypes.byref(count), PROCESSOR_COUNT, 0)
        return count.value

    def upload(self, array):
        array = np.ascontiguousarray(array)
        size = ctypes.c_size_t(array.nbytes)
        address = result_of("cuMemAlloc_v2", size)
        self.allocations.append(address)
        driver("cuMemcpy", address, ctypes.c_void_p(array.ctypes.data), size)
        return DeviceArray(address.value, array.shape, array.dtype)

    def download(self, source):
        array = np.empty(source.shape, source.dtype)
        to, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        driver("cuMemcpy", to, ctypes.c_void_p(source.address), size)
        return array

    def tensor_map(self, array, shape, box):
        """For a contiguous array seen as `shape`. A box of several rows is a swizzled panel."""
        room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
        self.maps.append(room)
        skipped = -ctypes.addressof(room) % TENSOR_MAP_ALIGNMENT
        encoded = (ctypes.c_uint8 * TENSOR_MAP_BYTES).from_buffer(room, skipped)
        rank, element = len(shape), array.dtype.itemsize
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        sizes = wide(*reversed(shape))
        strides = wide(*(element * int(x) for x in np.cumprod(shape[::-1])))
        swizzle = SWIZZLE_128_BYTES if box[-2] > 1 else SWIZZLE_NONE
        geometry = sizes, strides, narrow(*reversed(box)), narrow(*[1] * rank)
        options = 0, swizzle, PROMOTE_128_BYTES, 0
        address = ctypes.c_void_p(array.address)
        encode = "cuTensorMapEncodeTiled"
        driver(encode, encoded, MAP_TYPES[element], rank, address, *geometry, *options)
        return encoded

    def bind(self, kernel, blocks, arguments):
        """Returns a function that launches the kernel on arrays, tensor maps and numbers."""
        text = kernel.ptx.encode()
        self.libraries.append(result_of("cuLibraryLoadData", text, None, None, 0, None, None, 0))
        module = result_of("cuLibraryGetModule", self.libraries[-1])
        function = result_of("cuModuleGetFunction", module, kernel.name.encode())
        driver("cuFuncSetAttribute", function, MOST_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        values = [as_parameter(x) for x in arguments]
        config = (ctypes.c_uint32 * 14)(blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)

        def launch():
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            driver("cuLaunchKernelEx", config, function, pointers, None)

        return launch

    def median_ms(self, launch, samples=9, calls=5):
        """The time of one launch. The first sample also warms the GPU up, and is left out."""
        start, stop = result_of("cuEventCreate", 0), result_of("cuEventCreate", 0)
        times, elapsed = [], ctypes.c_float()
        for _ in range(samples + 1):
            # The first launch keeps the GPU busy while the others are queued.
            launch()
            driver("cuEventRecord", start, None)
            for _ in range(calls):
                launch()
            driver("cuEventRecord", stop, None)
            driver("cuEventSynchronize", stop)
            driver("cuEventElapsedTime", ctypes.byref(elapsed), start, stop)
            times.append(elapsed.value / calls)
        for event in (start, stop):
            driver("cuEventDestroy_v2", event)
        return float(np.median(times[1:]))


def as_parameter(argument):
    if isinstance(argument, DeviceArray):
        return ctypes.c_void_p(argument.address)
    return ctypes.c_int32(argument) if isinstance(argument, int) else argument
