"""Small kernels that each show what one instruction does, and the driver calls that run them.

`python tests/probes.py > tests/data/probes_h100.json` records a digest of each result on a GPU.
"""

import ctypes
import hashlib
import itertools
import json

import ml_dtypes
import numpy as np

THREADS, WORDS, SHARED_BYTES = 128, 32, 16384
#: Each thread has WORDS words of input in %a0 and on, and leaves its results in %d0 and on. Shared
#: memory holds all of the input, and %row is 16 bytes further for each thread.
KERNEL = """.version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry probe(.param .u64 data, .param .align 64 .b8 map[128]) {
  .reg .b32 %a<32>, %d<32>, %thread, %start, %row, %own, %barrier, %word;
  .reg .b64 %data, %descriptor, %left;
  .reg .pred %p;
  ld.param.u64 %data, [data];
  mov.u32 %thread, %tid.x;
  mad.wide.u32 %data, %thread, 128, %data;
  mov.u32 %start, memory;
  mad.lo.u32 %row, %thread, 16, %start;
  mad.lo.u32 %own, %thread, 128, %start;
  add.u32 %barrier, %start, 16384;
  PROLOGUE
  fence.proxy.async.shared::cta;
  bar.sync 0;
  BODY
  EPILOGUE
  ret;
}"""


def each_word(text, count=WORDS):
    return "\n".join(text.format(i=i, at=4 * i) for i in range(count))


def names(letter, count, first=0):
    return "{" + ", ".join(f"%{letter}{i}" for i in range(first, first + count)) + "}"


READ_SHARED = "bar.sync 0;\n" + each_word("ld.shared.b32 %d{i}, [%own+{at}];")


def warpgroup_product(swizzle, is_transposed, dtype, start, shared_left=None):
    """With `shared_left`, left lies 8 KiB behind right, and that says whether it is transposed."""
    fields = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62 | 1024 // 16 << 32 | 2048 // 16 << 16
    left, flags = names("a", 4), str(int(is_transposed))
    if shared_left is not None:
        left, flags = "%left", f"{int(shared_left)}, {flags}"
    return f"""
      cvt.u64.u32 %descriptor, %start;
      shr.u64 %descriptor, %descriptor, 4;
      add.u64 %descriptor, %descriptor, {fields + start // 16:#x};
      add.u64 %left, %descriptor, {8192 // 16};
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n64k16.f32.{dtype}.{dtype} {names("d", 32)}, {left},
        %descriptor, 1, 1, 1, {flags};
      wgmma.commit_group.sync.aligned;
      wgmma.wait_group.sync.aligned 0;"""


def box_copy(swizzle, column, row):
    return f"""
      setp.ne.u32 %p, %thread, 0;
      @%p bra issued;
      mbarrier.init.shared.b64 [%barrier], 1;
      fence.proxy.async.shared::cta;
      mov.u64 %descriptor, map;
      cvta.param.u64 %descriptor, %descriptor;
      mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%barrier], {16 * swizzle};
      cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%start], [%descriptor, {{{column}, {row}}}], [%barrier];
      mbarrier.arrive.shared.b64 _, [%barrier];
      issued: bar.sync 0;
      again: mbarrier.try_wait.parity.shared.b64 %p, [%barrier], 0;
      @!%p bra again;
      {READ_SHARED}"""


def box_store(column, row, wait="cp.async.bulk.wait_group 0;"):
    """The map's tensor is the input, so the results are that with the box written over it.

    They are read past the L1 cache, which still holds the input.
    """
    return f"""
      setp.ne.u32 %p, %thread, 0;
      @%p bra issued;
      mov.u64 %descriptor, map;
      cvta.param.u64 %descriptor, %descriptor;
      cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group
        [%descriptor, {{{column}, {row}}}], [%start];
      cp.async.bulk.commit_group;
      {wait}
      issued: bar.sync 0;
      {each_word("ld.global.cg.b32 %d{i}, [%data+{at}];")}"""


def paired_exchange(distance):
    """Each pair of warps meets at its own barrier. Then thread t reads from t xor distance."""
    return f"""
      st.shared.b32 [%own], %a1;
      shr.u32 %word, %thread, 6;
      add.u32 %word, %word, 1;
      bar.sync %word, 64;
      xor.b32 %word, %thread, {distance};
      mad.lo.u32 %word, %word, 128, %start;
      ld.shared.b32 %d0, [%word];"""


def probes():
    """The body, the kind of input and the map's swizzle, by name."""
    found = {}
    for suffix in ("", ".trans"):
        shape = f"sync.aligned.m8n8.x4{suffix}.shared.b16"
        found[f"ldmatrix{suffix}"] = f"ldmatrix.{shape} {names('d', 4)}, [%row];", "bits"
        body = f"stmatrix.{shape} [%row], {names('a', 4)};\n{READ_SHARED}"
        found[f"stmatrix{suffix}"] = body, "bits"
    for dtype, depth in (("bf16", 16), ("f16", 16), ("tf32", 8)):
        operands = ", ".join([names("d", 4), names("a", 4), names("a", 2, 4), names("d", 4)])
        body = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{dtype}.{dtype}.f32 {operands};"
        found[f"mma.{dtype}"] = body * 2, dtype
    for swizzle, is_transposed in itertools.product((0, 32, 64, 128), (False, True)):
        dtype, start = ("f16", 0) if swizzle == 32 else ("bf16", 0 if is_transposed else 32)
        body = warpgroup_product(swizzle, is_transposed, dtype, start)
        found[f"wgmma.{swizzle}" + ".trans" * is_transposed] = body, dtype
    for swizzle, is_transposed in itertools.product((64, 128), (False, True)):
        body = warpgroup_product(swizzle, False, "bf16", 0, shared_left=is_transposed)
        found[f"wgmma.{swizzle}.shared_left" + ".trans" * is_transposed] = body, "bf16"
    found["bar.named"] = paired_exchange(32), "bits"
    for swizzle in (32, 64, 128):
        found[f"tma.{swizzle}.store"] = box_store(8, 3), "bits", swizzle
        found[f"tma.{swizzle}.store.edge"] = box_store(88, 30), "bits", swizzle
        found[f"tma.{swizzle}"] = box_copy(swizzle, 8, -3), "bits", swizzle
        found[f"tma.{swizzle}.edge"] = box_copy(swizzle, 88, 30), "bits", swizzle
    for mode, clamp in (("up", 0x1800), ("down", 0x181F), ("bfly", 31), ("idx", 0x101F)):
        body = each_word(f"shfl.sync.{mode}.b32 %d{{i}}, %a0, {{i}}, {clamp}, 0xffffffff;")
        found[f"shfl.{mode}"] = body, "bits"
    for dtype in ("bf16", "f16"):
        body = each_word(f"cvt.rn.{dtype}x2.f32 %d{{i}}, %a{{i}}, %a0;")
        found[f"cvt.{dtype}"] = body, "ties"
    for op in ("prmt.b32", "shf.l.wrap.b32", "shf.r.clamp.b32", "mad.hi.s32", "fma.rn.f32"):
        body = each_word(f"{op} %d{{i}}, %a0, %a1, %a{{i}};")
        found[op] = body, "tf32" if "f32" in op else "bits"
    for op in ("cvt.rzi.s32.f32", "cvt.rni.f32.f32", "cvt.rn.f32.s32"):
        found[op] = each_word(f"{op} %d{{i}}, %a{{i}};"), "tf32"
    return found


def draw(kind):
    """Products of small integers are exact, in whichever order they are added."""
    count = THREADS * WORDS
    bits = np.frombuffer(hashlib.shake_128(b"probe").digest(4 * count), np.uint32)
    small = (bits.view(np.uint16) % 9).astype(np.float32) - 4
    if kind == "ties":
        return np.where(np.arange(count) % 2, bits & 0xFFFFF000, bits).astype(np.uint32)
    if kind == "tf32":
        return (small[:count] + 0.5).view(np.uint32) | bits >> 19
    narrow = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
    return small.astype(narrow[kind]).view(np.uint32) if kind in narrow else bits.copy()


class DriverError(Exception):
    pass


def driver(name, *arguments):
    library = ctypes.CDLL("libcuda.so.1")
    if status := getattr(library, name)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{name}: {text.value.decode()}")


def result_of(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


def run_probe(body, kind="bits", swizzle=128):
    data, size = draw(kind), ctypes.c_size_t(4 * THREADS * WORDS)
    load = "ld.global.b32 %a{i}, [%data+{at}]; st.shared.b32 [%own+{at}], %a{i}; mov.b32 %d{i}, 0;"
    text = KERNEL.replace("PROLOGUE", each_word(load)).replace("BODY", body)
    text = text.replace("EPILOGUE", each_word("st.global.b32 [%data+{at}], %d{i};"))
    driver("cuInit", 0)
    driver("cuCtxPushCurrent_v2", result_of("cuDevicePrimaryCtxRetain", 0))
    library = result_of("cuLibraryLoadData", text.encode(), None, None, 0, None, None, 0)
    module = result_of("cuLibraryGetModule", library)
    function, address = (
        result_of("cuModuleGetFunction", module, b"probe"),
        result_of("cuMemAlloc_v2", size),
    )
    driver("cuMemcpy", address, data.ctypes._as_parameter_, size)

    # The input, as 40 rows of 100 halves that lie 256 bytes apart.
    room = ctypes.create_string_buffer(192)
    tensor_map = ctypes.c_void_p(-(-ctypes.addressof(room) // 64) * 64)
    wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    shape = wide(100, 40), wide(256), narrow(swizzle // 2, 16), narrow(1, 1)
    mode = {32: 1, 64: 2, 128: 3}[swizzle]
    driver("cuTensorMapEncodeTiled", tensor_map, 1, 2, address, *shape, 0, mode, 0, 0)
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(address), tensor_map)
    config = (ctypes.c_uint32 * 14)(1, 1, 1, THREADS, 1, 1, SHARED_BYTES + 16)
    driver("cuLaunchKernelEx", config, function, arguments, None)
    driver("cuMemcpy", data.ctypes._as_parameter_, address, size)
    driver("cuCtxPopCurrent_v2", None)
    return hashlib.sha256(data).hexdigest()[:16]


if __name__ == "__main__":
    print(json.dumps({name: run_probe(*probe) for name, probe in probes().items()}, indent=2))
