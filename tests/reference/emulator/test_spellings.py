"""How a module may be written: the order of modifiers, kinds of register, calls, and source lines."""

import random

import numpy as np
import pytest

from nvfp4.cuda_kernels.runtime.toolchain import BuildError, assemble
from nvfp4.reference.emulator import EmulationError, launch
from nvfp4.reference.emulator.kernel import Kernel
from tests.reference.emulator.snippets import module, run
from tests.reference.emulator.test_tcgen05 import ONE
from tests.support import needs_toolchain

STATEMENTS = [
    "tcgen05.cp.cta_group::1.32x128b.warpx4 [r0], w0;",
    "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r1}, [r0];",
    "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 [r0], w0, w1, r1, [r2], [r3], p;",
    "cp.async.bulk.tensor.1d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::cluster"
    ".cta_group::2.L2::cache_hint [r0], [tensor, {r1}], [r2], h, w0;",
    "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [r0], 16;",
    "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {r0, r1}, [r2];",
    "ld.global.nc.L1::no_allocate.v2.b32 {r0, r1}, [base];",
    "cvt.rn.satfinite.e2m1x2.f32 b0, r0, r1;",
    "atom.relaxed.gpu.global.add.u32 r0, [base], 1;",
]


@needs_toolchain
@pytest.mark.lengthy
@pytest.mark.parametrize("statement", STATEMENTS, ids=lambda text: text[:16])
def test_every_order_of_modifiers_that_ptxas_takes(statement):
    opcode, operands = statement.split(" ", 1)
    words, rng, accepted = opcode.split("."), random.Random(0), set()
    for _ in range(16):
        start = rng.randrange(1, len(words) - 1)
        spelling = ".".join(words[:start] + rng.sample(words[start:], len(words) - start))
        ptx = module(f"{spelling} {operands}", "sm_100a")
        try:
            assemble(ptx, "sm_100a")
        except BuildError:
            continue
        Kernel(ptx)
        accepted.add(spelling)
    assert accepted - {opcode}


def test_reordered_modifiers_keep_their_meaning():
    body = ONE.body.replace("32x128b.warpx4", "warpx4.32x128b").replace("32x32b.x8.b32", "x8.b32.32x32b")
    assert np.array_equal(ONE.product(body), ONE.expected)
    assert run("cvt.f32.s32.rn r0, 3; st.b32.global [mine], r0;")[0] == 0x4040_0000
    assert run("cvt.s32.f32.rzi r0, 0f40400000; st.b32.global [mine], r0;")[0] == 3


def test_all_the_instructions_that_cannot_run_are_named_at_once():
    body = "add.sat.s32 r0, r0, r0;\nadd.sat.s32 r1, r1, r1;\ntcgen05.fence::after_thread_sync;\ncall f, ();"
    with pytest.raises(EmulationError) as caught:
        run(body)
    assert [line.split(", `")[0] for line in str(caught.value).splitlines()] == [
        "add.sat.s32 is not modelled (line 10",
        "sm_90a does not have tcgen05.fence::after_thread_sync (line 12",
        "call.f is not modelled (line 13",
    ]


def test_128_bit_and_vector_registers():
    body = """.reg .b128 wide; .reg .v4 .b32 four;
    ld.global.b128 wide, [base+16]; mov.b128 {w0, w1}, wide; mov.b128 wide, {w1, w0};
    st.shared.b128 [0], wide; ld.shared.v4.b32 four, [0]; add.u32 four.y, four.y, four.w;
    st.global.v4.b32 [base], four;"""
    assert run(body, threads=1)[:4].tolist() == [6, 12, 4, 5]


def test_an_indexed_branch():
    body = """targets: .branchtargets zero, one; shr.u32 r0, tid, 5; brx.idx r0, targets;
    one: st.global.b32 [mine], 11; ret; zero: st.global.b32 [mine], 10;"""
    assert run(body, threads=64)[:64].tolist() == [10] * 32 + [11] * 32
    with pytest.raises(EmulationError, match="branch 2 of 2"):
        run(body, threads=96)


FUNCTIONS = """.func (.param .align 4 .b8 both[8]) order(.param .b32 x, .param .b32 y)
{
.reg .pred p; .reg .b32 r0, r1; ld.param.b32 r0, [x]; ld.param.b32 r1, [y]; setp.lt.u32 p, r0, r1;
@p bra kept; st.param.v2.b32 [both], {r1, r0}; ret;
kept: st.param.v2.b32 [both], {r0, r1};
}
.func forever() { call forever; }
.visible"""
ORDER = """{{ .param .b32 a; .param .b32 b; .param .align 4 .b8 c[8]; st.param.b32 [a], {0};
st.param.b32 [b], {1}; st.param.b32 [c+{2}], 99; {3} call (c), order, (a, b); ld.param.b32 r0, [c+{2}]; }}"""


def test_calls_of_the_module_s_own_functions():
    clamp = ORDER.format("tid", 5, 4, "") + ORDER.format("r0", 9, 0, "@!first") + "st.global.b32 [mine], r0;"
    out = np.zeros(32, np.uint32)
    launch(module(clamp, "sm_90").replace(".visible", FUNCTIONS), [out, bytes(128)], grid=1, block=32)
    assert out.tolist() == [99, *np.arange(1, 32).clip(5, 9)]
    with pytest.raises(EmulationError, match=r"call\.forever is not modelled"):
        Kernel(module("call forever;", "sm_90").replace(".visible", FUNCTIONS))


def text(name, value):
    return f".global .align 1 .b8 {name}[{len(value) + 1}] = {{{', '.join(map(str, value.encode()))}}};"


FORM = "%s %02d: %.1f %llx%%\n"
CALLS = f""".version 8.7
.target sm_90
.address_size 64
.extern .func (.param .b32 count) vprintf (.param .b64 a, .param .b64 b);
{text("form", FORM)} {text("word", "lane")}
.visible .entry k()
{{
.local .align 8 .b8 values[32]; .reg .b32 i; .reg .b64 at, to;
.loc 1 7 0
mov.u32 i, %tid.x; mov.u64 to, values; cvta.global.u64 at, word;
st.local.b64 [to], at; st.local.b32 [to+8], i; st.local.f64 [to+16], 0d4004000000000000;
st.local.b64 [to+24], 255;
cvta.local.u64 to, to; cvta.global.u64 at, form;
{{ .param .b64 param0; .param .b64 param1; .param .b32 retval0;
st.param.b64 [param0+0], at; st.param.b64 [param1], to;
call.uni (retval0), vprintf, (param0, param1); ld.param.b32 i, [retval0+0]; }}
.loc 1 9 4
.loc 2 100 1, function_name $L__info_string0, inlined_at 1 9 4
LAST
}}
.file 1 "mine.cu"
.file 2 "library.h"
"""


def test_printf(capsys):
    launch(CALLS.replace("LAST", ""), [], grid=1, block=2)
    assert capsys.readouterr().out == "lane 00: 2.5 ff%\nlane 01: 2.5 ff%\n"


def test_a_failed_assertion_names_the_line_that_called_the_library():
    fail = """.param .b64 a; .param .b32 b; cvta.global.u64 at, word; st.param.b64 [a], at;
    st.param.b32 [b], 5; call.uni __assertfail, (a, a, b, a, a);"""
    with pytest.raises(EmulationError, match=r"assertion `lane` at lane:5 failed .* from mine\.cu:9\)"):
        launch(CALLS.replace("LAST", fail), [], grid=1, block=1)
