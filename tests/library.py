"""The C API through ctypes, on NumPy arrays of any strides."""

import ctypes
import functools
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("RECURC_BUILD_DIR", ROOT / "build")).resolve()
SIMULATOR = BUILD / "simulator" / "libcuda.so.1"
DTYPES = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f64": np.dtype(np.float64),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
}
FORMS = ["auto", "serial", "chunked", "decode"]
#: The device's best; and on a GPU also what every device has, and matrices of unknown layout.
VULKAN_TARGETS = {"vulkan": "", "vulkan_portable": "vulkan", "vulkan_opaque": None}


class Device(ctypes.Structure):
    _fields_ = [("backend", ctypes.c_int32), ("index", ctypes.c_int32)]


class Tensor(ctypes.Structure):
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("device", Device),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    ]


class RecurcError(Exception):
    pass


@functools.cache
def library():
    loaded = ctypes.CDLL(str(BUILD / "lib" / "librecurc.so"))
    loaded.recurc_last_error.restype = ctypes.c_char_p
    loaded.recurc_text_data.restype = ctypes.c_char_p
    loaded.recurc_call_residuals.restype = ctypes.c_size_t
    return loaded


def call(name, *arguments):
    def convert(value):
        if isinstance(value, str):
            return value.encode()
        return ctypes.c_int64(value) if isinstance(value, int) else value

    if getattr(library(), f"recurc_{name}")(*map(convert, arguments)) != 0:
        raise RecurcError(library().recurc_last_error().decode())


def create(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(handle))
    return handle


def query(name, *arguments):
    return json.loads(library().recurc_text_data(create(name, *arguments)))


@functools.cache
def device_of(backend):
    """The backend's first device, or {}."""
    return next((x for x in query("devices")["devices"] if x["backend"] == backend), {})


def device_target(backend):
    return device_of(backend).get("target")


def resolve(target):
    """The backend's number, and the name that the library has for the target."""
    if target in VULKAN_TARGETS:
        return 2, device_target("vulkan") if target == "vulkan_opaque" else VULKAN_TARGETS[target]
    return 0 if target in ("", "cpu") else 2 if target.startswith("vulkan") else 1, target


def load_spec(spec):
    """A built-in's name, a path from the project's root, or a spec's text."""
    if "rec.func" in spec:
        return create("spec_parse", "test.mlir", spec, len(spec.encode()))
    return create("spec_load", str(ROOT / spec) if spec.endswith((".mlir", ".bundle")) else spec)


def make_config(
    values=(), dtypes=(), drop=(), present=(), target="", form="auto", chunk=0, **switches
):
    config = create("config_create")
    for name, value in dict(values).items():
        call("config_set", config, name, str(value).lower())
    for name, dtype in dict(dtypes).items():
        call("config_set_dtype", config, name or None, list(DTYPES).index(dtype))
    for name, axis in dict(drop).items():
        call("config_drop_axis", config, name, axis)
    for name, is_present in dict(present).items():
        call("config_set_present", config, name, is_present)
    call("config_set_target", config, resolve(target)[1])
    call("config_set_form", config, FORMS.index(form))
    call("config_set_chunk", config, chunk)
    for name, value in switches.items():
        call(f"config_set_{name}", config, value)
    return config


def describe(arrays, device, address=lambda array: array.ctypes.data):
    """The arguments that pass a dict of arrays: the tensors, and their count."""

    def tensor(name, array):
        vector = ctypes.c_int64 * array.ndim
        return Tensor(
            ctypes.sizeof(Tensor),
            name.encode(),
            address(array),
            device,
            list(DTYPES.values()).index(array.dtype),
            array.ndim,
            vector(*array.shape),
            vector(*(stride // array.itemsize for stride in array.strides)),
        )

    return (Tensor * len(arrays))(*(tensor(*item) for item in arrays.items())), len(arrays)


def owner_of(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def launch(spec, config, arrays, target, index=0, lends_workspace=True):
    """Runs in place and returns the plan. A GPU gets a copy of all the memory around each view."""
    device = Device(resolve(target)[0], index)
    on_gpu = device.backend != 0
    owners = {id(owner_of(array)): owner_of(array) for array in arrays.values()}
    mirrors = {}
    for key, owner in owners.items() if on_gpu else ():
        # The copy is as misaligned as the original.
        start = create("allocate", device, owner.nbytes + owner.ctypes.data % 16)
        mirrors[key] = start, ctypes.c_void_p(start.value + owner.ctypes.data % 16)
        call("copy_to_device", device, mirrors[key][1], owner.ctypes._as_parameter_, owner.nbytes)

    def address(array):
        owner = owner_of(array)
        shift = mirrors[id(owner)][1].value - owner.ctypes.data if on_gpu else 0
        return array.ctypes.data + shift

    tensors = describe(arrays, device, address)
    kernel = create("prepare", spec, config, *tensors)
    size = create("kernel_workspace", kernel, *tensors).value or 0
    workspace, poison = create("allocate", device, size), np.full(size, 0xFF, np.uint8)
    if not device_of("cuda").get("name", "").startswith("Simulated"):  # which has its own poison
        call("copy_to_device", device, workspace, poison.ctypes._as_parameter_, size)
    try:
        call("launch", kernel, *tensors, workspace, size * lends_workspace, None)
    finally:
        # A GPU writes its results even where it reports bad indices.
        for key, (start, mirror) in mirrors.items():
            owner = owners[key]
            call("copy_to_host", device, owner.ctypes._as_parameter_, mirror, owner.nbytes)
            call("deallocate", device, start)
        call("deallocate", device, workspace)
    call("check_errors")
    variant = create("kernel_variant", kernel, *tensors).value or 0
    bound = create("bind", kernel, *tensors)
    return query("kernel_plan", kernel) | {
        "variant": variant,
        "workspace": size,
        "segments": library().recurc_call_segments(bound),
        "residuals": library().recurc_call_residuals(bound),
    }
