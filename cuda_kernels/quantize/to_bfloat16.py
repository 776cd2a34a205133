"""The kernel that rounds float32 and float64 x to bfloat16.

CuPy's own casts flush subnormals, so no library's casts are used.
"""

from nvfp4.cuda_kernels.common.elementwise import item_index, make_load_block, make_store_block
from nvfp4.cuda_kernels.host.specs import Narrow, NarrowArguments
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction


def build(spec: Narrow, target: str) -> DeviceFunction:
    load_block, store_block = make_load_block(spec.dtype), make_store_block("bfloat16")

    def kernel(args: NarrowArguments) -> None:
        index = item_index()
        if index < args.blocks:
            store_block(args.out, index, load_block(args.x, index))

    return kernel
