import dataclasses
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.families import gemm_spec
from nvfp4.cuda_kernels.host.tiles.sm90 import Sm90Tile
from nvfp4.cuda_kernels.runtime import cache, compiler, toolchain, worker
from nvfp4.cuda_kernels.runtime.toolchain import Binary, BuildError
from nvfp4.reference.operations import OPERATIONS
from tests.support import needs_toolchain, output_of, python

pytestmark = needs_toolchain

SPEC = specs.Dequantize("float16")
BUILD = """
import hashlib, sys
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.runtime.compiler import compile_kernel
from nvfp4.cuda_kernels.runtime.compiler import _worker
cubin = compile_kernel(specs.Dequantize("float16"), "sm_90a").cubin
assert "numba" not in sys.modules
print(hashlib.sha256(cubin).hexdigest(), _worker._process is not None)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.lengthy
def test_processes_share_a_cache_and_a_warm_one_spares_numba(folder):
    cold = [output_of(process).split() for process in [python("-c", BUILD) for _ in range(4)]]
    assert len({digest for digest, _ in cold}) == 1 and "True" in [imported for _, imported in cold]
    assert [path.suffix for path in folder.iterdir()] == [".zip"]
    assert output_of(python("-c", BUILD)).split() == [cold[0][0], "False"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:200] + b"\0\1" + b[202:]]
)
@pytest.mark.lengthy
def test_a_damaged_entry_is_rebuilt(folder, damage):
    good, key = compiler.compile_kernel(SPEC, "sm_90a"), compiler.cache_key(SPEC, "sm_90a")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(key) is None
    assert compiler.compile_kernel(SPEC, "sm_90a").cubin == good.cubin
    assert cache.load(key).cubin == good.cubin


def test_no_changed_byte_goes_unnoticed(folder):
    binary = Binary("some ptx", bytes(range(40)), 32)
    cache.store("key", binary)
    intact = (folder / "key.zip").read_bytes()
    for position in range(len(intact)):
        (folder / "key.zip").write_bytes(
            intact[:position] + bytes([intact[position] ^ 0x11]) + intact[position + 1 :]
        )
        assert cache.load("key") in (None, binary)
    (folder / "other.zip").write_bytes(intact)
    assert cache.load("other") is None


def test_an_unwritable_home_warns_and_still_builds(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # permissions would not stop root
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in {"NVFP4_CACHE_DIR", "XDG_CACHE_HOME"} & set(os.environ):
        monkeypatch.delenv(name)
    with pytest.warns(UserWarning, match="set NVFP4_CACHE_DIR"):
        assert compiler.compile_kernel(SPEC, "sm_90a").cubin


def test_the_key_covers_spec_target_sources_and_toolchain(tmp_path, monkeypatch):
    keys = [compiler.cache_key(SPEC, target) for target in ("sm_90a", "sm_80")]
    tile = Sm90Tile(16, 128, 1, 2, 4, commit_steps=2)
    for variant in (tile, dataclasses.replace(tile, stages=5)):  # these two have the same name
        keys.append(
            compiler.cache_key(
                gemm_spec(variant, "bfloat16", specs.Epilogue(OPERATIONS["gemm"], "float32")), "sm_90a"
            )
        )
    (tmp_path / "ptx").mkdir()
    for text in ("a = 1", "a = 2"):
        (tmp_path / "ptx/helper.py").write_text(text)
        monkeypatch.setattr(compiler, "KERNEL_SOURCES", compiler.source_digest([tmp_path]))
        keys.append(compiler.cache_key(SPEC, "sm_90a"))
    monkeypatch.setattr(toolchain, "versions", lambda: {"ptxas": "99"})
    keys.append(compiler.cache_key(SPEC, "sm_90a"))
    assert len(set(keys)) == len(keys)


def test_a_spill_is_a_warning_that_fails_any_test():
    loads = "".join(f"ld.volatile.global.b32 r{i}, [p];" for i in range(100))
    stores = "".join(f"st.volatile.global.b32 [p], r{i};" for i in range(100))
    head = ".version 8.0\n.target sm_90a\n.address_size 64\n.entry k(.param .u64 a) .maxnreg {}\n"
    body = f"{{.reg .b32 r<100>; .reg .b64 p; ld.param.u64 p, [a]; {loads} {stores} ret;}}"
    assert toolchain.assemble(head.format(128) + body, "sm_90a").registers > 100
    with pytest.raises(RuntimeWarning, match="spills"):
        toolchain.assemble(head.format(32) + body, "sm_90a")


@pytest.mark.lengthy
def test_serialised_wgmma_fails_the_build():
    spec = gemm_spec(
        Sm90Tile(16, 128, 1, 2, 4, commit_steps=2), "bfloat16", specs.Epilogue(OPERATIONS["gemm"], "float32")
    )
    ptx = compiler.compile_kernel(spec, "sm_90a").ptx
    assert "wgmma.wait_group.sync.aligned 0;" in ptx
    with pytest.raises(BuildError, match="serialised"):  # the accumulators are then read while in flight
        toolchain.assemble(ptx.replace("wgmma.wait_group.sync.aligned 0;", ""), "sm_90a")


def test_a_bad_target():
    with pytest.raises(ValueError, match="like 'sm_90a'"):
        compiler.compile_kernel(SPEC, "hopper")


def test_import_loads_no_heavy_library():
    heavy = {"numba", "torch", "cupy", "cuda.bindings", "scipy"}
    script = f"import sys, nvfp4; print(sorted({heavy} & set(sys.modules)))"
    assert output_of(python("-c", script)) == "[]"


@pytest.mark.gpu
def test_start_up_compiles_each_planned_kernel_once(folder):
    script = """
import numpy as np, nvfp4
from nvfp4.cuda_kernels.runtime.compiler import _worker
w = nvfp4.pack(*[nvfp4.quantize(np.ones((8960, 1536), np.float32))] * 2)
tiles = set()
for m in range(1, 301):
    x = np.ones((m, 1536), "bfloat16")
    nvfp4.gate_up_swiglu(x, w)
    tiles.add(nvfp4.plan(x, w).tile)
print(_worker._process is not None, len(tiles))
"""
    first, kernels = output_of(python("-c", script)), len(list(folder.glob("*gate_up_swiglu*")))
    assert first == f"True {kernels}"
    assert 2 <= kernels <= 1 + 300 // 16  # Hopper's tiles fit M to 16 tokens
    assert output_of(python("-c", script)) == f"False {kernels}"


@pytest.mark.lengthy
def test_a_worker_is_replaced_and_builds_the_same_code(monkeypatch):
    monkeypatch.setattr(worker, "BUILDS_PER_PROCESS", 2)
    own, children, cubins = worker.Worker(), [], set()
    for _ in range(3):
        cubins.add(toolchain.assemble(own.ptx(SPEC, "sm_90a"), "sm_90a").cubin)
        children.append(own._process)
    own.stop()
    assert len(cubins) == 1 and children[0] is children[1] is not children[2]
    assert None not in [child.poll() for child in children]


def test_closures_are_one_device_function_only_if_they_would_compile_alike():
    from nvfp4.cuda_kernels.runtime.numba_glue import asm, device, static_fold, static_map

    def make(value, default=0):
        return device(lambda x=default: x + value)

    def variety():
        numbers = [1, True, 1.0, np.float32(1), 0.0, -0.0, (1, 0), (True, 0)]
        snippets = [asm("trap;"), asm("exit;"), asm("exit;", pure=True)]
        loops = [
            static_map(2, make(1)),
            static_map(3, make(1)),
            static_map(2, make(2)),
            static_fold(2, make(1)),
        ]
        return [*map(make, numbers + snippets + loops), make(1, default=1)]

    first = variety()
    assert len(set(first)) == len(first) and variety() == first


@pytest.mark.lengthy
def test_a_kernel_does_not_depend_on_what_its_worker_built_before():
    tile, cubins = Sm90Tile(16, 128, 1, 2, 4, commit_steps=2), []
    kernels = [
        gemm_spec(tile, "bfloat16", specs.Epilogue(OPERATIONS["gemm"], "float32")),
        gemm_spec(tile, "float16", specs.Epilogue(OPERATIONS["gate_up_swiglu"], "float16")),
    ]
    for order in kernels, kernels[::-1]:
        own = worker.Worker()
        cubins.append({spec: toolchain.assemble(own.ptx(spec, "sm_90a"), "sm_90a").cubin for spec in order})
        own.stop()
    assert cubins[0] == cubins[1]


@pytest.mark.parametrize("tiles", [1, 2, 7])
def test_building_begins_at_once_uses_every_core_and_misses_no_latecomer(monkeypatch, tiles):
    kernels = [SimpleNamespace(tile=number % tiles, number=number) for number in range(13)]
    built, begun, all_cores = [], threading.Event(), threading.Barrier(3, timeout=20)

    def found():
        yield kernels[0]
        assert begun.wait(20)
        yield from kernels[1:]

    def build(spec, target, own):
        if spec.number and own not in [each for number, each in built if number]:
            all_cores.wait()
        return own

    monkeypatch.setattr(compiler, "usable_cores", lambda: 3)
    monkeypatch.setattr(compiler, "_build", build)
    compiler.compile_together(
        found(), "sm_90a", lambda spec, own: (built.append((spec.number, own)), begun.set())
    )
    assert sorted(number for number, _ in built) == list(range(13))
    assert len({own for _, own in built}) == 3


@pytest.mark.lengthy
def test_an_error_in_a_kernel_comes_with_its_traceback(folder):
    with pytest.raises(BuildError, match=r"(?s)did not compile.*dequantize\.py.*int3"):
        compiler.compile_kernel(specs.Dequantize("int3"), "sm_90a")
    assert compiler.compile_kernel(SPEC, "sm_90a").cubin


def stand_in(monkeypatch, script):
    """Has each new worker run this script once it has been asked for a kernel."""
    monkeypatch.setattr(
        worker, "COMMAND", (sys.executable, "-c", f"import os, time; os.read(0, 1); {script}")
    )
    monkeypatch.setattr(compiler, "_worker", worker.Worker())


def build_together():
    compiler.compile_together([SPEC, specs.Narrow("float32")] * 3, "sm_90a", print)


each_way = pytest.mark.parametrize("build", [lambda: compiler.compile_kernel(SPEC, "sm_90a"), build_together])


@each_way
def test_a_worker_that_dies_is_reported(folder, monkeypatch, build):
    stand_in(monkeypatch, "os.kill(os.getpid(), 9)")
    with pytest.raises(BuildError, match=r"ended with status -9.*memory"):
        build()


@each_way
@pytest.mark.lengthy
def test_ctrl_c_ends_the_workers_and_the_next_build_succeeds(folder, monkeypatch, build):
    command, start_child, children = worker.COMMAND, worker.start_child, []
    stand_in(monkeypatch, "time.sleep(30)")
    monkeypatch.setattr(
        worker, "start_child", lambda *a, **o: children.append(start_child(*a, **o)) or children[-1]
    )

    def press_ctrl_c():
        while not children:
            time.sleep(0.05)
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            build()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert children and None not in [child.poll() for child in children]
    monkeypatch.setattr(worker, "COMMAND", command)
    assert compiler.compile_kernel(SPEC, "sm_90a").cubin
    compiler._worker.stop()


_FORK = """
import os, sys
from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.runtime import compiler
compiler.compile_kernel(specs.Narrow("float32"), "sm_90a")
parents, child = compiler._worker._process.pid, os.fork()
dtype = "float16" if child else "bfloat16"
assert dtype in compiler.compile_kernel(specs.Dequantize(dtype), "sm_90a").ptx
assert (compiler._worker._process.pid == parents) == bool(child)
sys.exit(child and os.wait()[1] and 1)
"""


@pytest.mark.lengthy
def test_a_forked_process_gets_a_worker_of_its_own(folder):
    output_of(python("-c", _FORK))
    assert len(list(folder.iterdir())) == 3
