"""Has the driver encode a tensor map, and mends what it gets wrong on Blackwell."""

import ctypes

from nvfp4.cuda_kernels.runtime.device import TiledTensor
from nvfp4.cuda_kernels.runtime.driver import check, cu

# NVIDIA's release notes for driver 595.71.05 describe the fault. If a tensor with gaps spans less than
# 128 KB, the driver may set bit 85 of its map, and a copy then now and then reads an illegal address.
_SMALL_BYTES = 128 << 10
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)
_BLACKWELL = range(10, 13)  # The bit may mean something else in other generations.


def _span(tensor: TiledTensor) -> int:
    """Returns the number of bytes from the tensor's first to its last."""
    row, *others = tensor.sizes
    row_bytes = row // 2 if tensor.padded_nibbles else row * tensor.item_bytes
    steps = zip(others, tensor.byte_strides, strict=True)
    return row_bytes + sum((size - 1) * stride for size, stride in steps)


def encode(tensor: TiledTensor, generation: int) -> bytes:
    """Returns the map for a card of this major compute capability, whose context must be current."""
    swizzle = f"{tensor.swizzle_bytes}B" if tensor.swizzle_bytes else "NONE"
    item = "16U4_ALIGN16B" if tensor.padded_nibbles else f"UINT{8 * tensor.item_bytes}"
    encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{item}"),
        len(tensor.sizes),
        tensor.pointer,
        [cu.cuuint64_t(size) for size in tensor.sizes],
        [cu.cuuint64_t(stride) for stride in tensor.byte_strides],
        [cu.cuuint32_t(size) for size in tensor.box],
        [cu.cuuint32_t(1)] * len(tensor.sizes),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    raw = bytearray(ctypes.string_at(check(encoded).getPtr(), 128))
    # CUTLASS and Triton clear the bit in every small map, but only up to CUDA 13.1. Drivers for 13.2 and
    # 13.3 are reported to have the fault too, so the driver's version is not consulted.
    if generation in _BLACKWELL and _span(tensor) < _SMALL_BYTES:
        raw[_FAULTY_BYTE] &= ~(1 << _FAULTY_BIT)
    return bytes(raw)
