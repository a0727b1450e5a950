"""The device headers compile through NVRTC, with no GPU and no header from outside `csrc`."""

import ctypes
import ctypes.util
import sys
from pathlib import Path

import pytest

from edgefuse.resources import resource_dir

CSRC = resource_dir("csrc")
# The sums on tiles need an aggregation's two packs a lane, which a unit for attention has not.
HEADERS = sorted({path.name for path in (CSRC / "cuda").glob("*.cuh")} - {"tile_sum.cuh"})
SPMM = """
namespace edgefuse {
extern "C" __global__ EF_TUNED(kSumTuning) void spmm(Aggregate call, Layout layout,
                                                     MergeSpace space) {
  EF_WALK(kSumTuning) walk(call.by_dst, layout, false);
  const Columns cols(call.shape, layout, walk.lane, walk.lane.strip);
  while (walk.next_item()) {
    Row x[kSumTuning.batch];
    Floats sum{};
    const auto load = [&](const auto& batch) {
      for (int i = 0; i < kSumTuning.batch; ++i)
        x[i] = cols.load(call.messages.x, batch.neighbour[i], batch.has(i));
    };
    walk.for_each_batch(load, [&](const auto&) {
      for (const Row& row : x)
        for (int c = 0; c < kLaneValues; ++c) sum[c] += row[c];
    });
    if (merge_chunks(sum, call.by_dst, walk.lane, layout, space))
      cols.store(call.out, walk.lane.item.row, sum);
  }
}
static_assert(Extreme<Reduce::kMax>::kStart < -3.4e38f);
}
"""


@pytest.fixture(scope="module")
def nvrtc():
    from_pip = [each for root in sys.path for each in Path(root).glob("nvidia/*/lib/libnvrtc.so.*")]
    if not (library := from_pip[0] if from_pip else ctypes.util.find_library("nvrtc")):
        pytest.skip("no NVRTC; install the `nvcc` extra")
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)  # NVRTC opens it by name, and pip's folder is on no search path
    return ctypes.CDLL(library)


def compile_to_ptx(nvrtc, source, *options, kernels=()):
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"test.cu", 0, None, None)

    def read(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    try:
        for kernel in kernels:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        flags = [each.encode() for each in ("-std=c++20", f"-I{CSRC}", *options)]
        failed = nvrtc.nvrtcCompileProgram(
            program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
        )
        assert not failed, read("ProgramLog")
        return read("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@pytest.mark.parametrize(
    ("dtype", "score", "arch"),
    [("Float32", "DotScore", 90), ("BFloat16", "GatV2Score", 90), ("Float16", "GatScore", 80)],
)
def test_every_device_header_and_a_new_kernel_on_the_walk(nvrtc, dtype, score, arch):
    source = "".join(f'#include "cuda/{name}"\n' for name in HEADERS) + SPMM
    options = (f"-DEDGEFUSE_DTYPE={dtype}", f"-DEDGEFUSE_SCORE={score}", f"-arch=compute_{arch}")
    backward = "edgefuse::backward_by_source<edgefuse::Score, edgefuse::Form::kUsual>"
    ptx = compile_to_ptx(nvrtc, source, *options, kernels=[backward])
    assert ".entry spmm(" in ptx
    assert "backward_by_source" in ptx
    assert "ld.global.nc.L2::256B" in ptx  # the walk's load of column indices


@pytest.mark.parametrize(("dtype", "arch"), [("Float32", 90), ("BFloat16", 80), ("Float16", 80)])
def test_the_sums_on_tiles(nvrtc, dtype, arch):
    options = (f"-DEDGEFUSE_DTYPE={dtype}", f"-arch=compute_{arch}")
    source, kernel = '#include "cuda/tile_sum.cuh"', "edgefuse::tile_sum<true>"
    assert "mma.sync" in compile_to_ptx(nvrtc, source, *options, kernels=[kernel])


@pytest.mark.parametrize("dtype", ["BFloat16", "Float16"])
def test_attention_on_tiles(nvrtc, dtype):
    options = (f"-DEDGEFUSE_DTYPE={dtype}", "-DEDGEFUSE_SCORE=DotScore", "-arch=compute_80")
    kernels = ["edgefuse::attend_on_tiles<1>", "edgefuse::backward_on_tiles<2, true>"]
    source = '#include "cuda/tile_attention.cuh"'
    assert "mma.sync" in compile_to_ptx(nvrtc, source, *options, kernels=kernels)


@pytest.mark.parametrize("header", ["common/calls.h", "cuda/launch.h"])
def test_host_code_is_refused(nvrtc, header):
    with pytest.raises(AssertionError, match="error"):
        compile_to_ptx(nvrtc, f'#include "{header}"')
