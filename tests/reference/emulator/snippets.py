"""Launches a few lines of hand-written PTX."""

import struct

import numpy as np

from nvfp4.reference.emulator import GlobalMemory, Kernel, TensorMap

_MODULE = """.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry snippet(.param .u64 data, .param .align 64 .b8 map[128])
{
.reg .pred p, q, first; .reg .b16 h; .reg .b32 r<8>, tid, rank; .reg .b64 w<3>, base, mine, tensor;
ld.param.u64 base, [data]; mov.u32 tid, %tid.x; mov.u32 rank, %ctaid.x; mad.wide.u32 mine, tid, 4, base;
mov.b64 tensor, map; cvta.param.u64 tensor, tensor; setp.eq.u32 first, tid, 0;
BODY
ret;
}"""


def run(body, *, threads=32, cluster=1, seed=0):
    """`base` points to the words 0 to 127, `mine` to word tid, and `tensor` is a map of 4 words a box."""
    memory = GlobalMemory()
    data = memory.upload(np.arange(128, dtype=np.uint32))
    arguments = [struct.pack("<Q", data.pointer), bytes(TensorMap(data.pointer, 4, (128,), (), (4,)))]
    grid, kernel = (cluster, 1, 1), Kernel(_MODULE.replace("BODY", body))
    kernel.launch(memory, arguments, grid, threads, cluster=grid, shared_bytes=2048, seed=seed)
    return data.data.view(np.uint32)
