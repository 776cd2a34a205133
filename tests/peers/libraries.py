"""Each library's quantizer and decoder, called through its own functions."""

import copy

import torch
from bitsandbytes.functional import dequantize_4bit
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from nvfp4.reference.arrays import to_numpy
from tests.support import assert_bits


class ModelOpt:
    kind, decoded_dtype = "multiply", "float32"
    global_from_amax = staticmethod(NVFP4QTensor.get_weights_scaling_factor_2)

    @staticmethod
    def quantize(x, global_scale):
        packed, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=global_scale)
        return packed._quantized_data, scales

    @staticmethod
    def dequantize(codes, scales, global_scale):
        packed = NVFP4QTensor((*codes.shape[:-1], 2 * codes.shape[-1]), torch.float32, codes)
        return packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})


class CompressedTensors:
    kind, decoded_dtype = "divide", "bfloat16"
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")

    @staticmethod
    def global_from_amax(amax):
        return generate_gparam(-amax, amax)

    @staticmethod
    def block_scales(x, scheme, global_scale=None):
        """The library leaves each block's range to its caller."""
        low, high = x.unflatten(-1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
        return calculate_qparams(low, high, scheme.weights, global_scale)[0]

    @classmethod
    def quantize(cls, x, global_scale):
        scales = cls.block_scales(x, cls.scheme, global_scale)
        layer = {"weight": x, "weight_scale": scales, "weight_global_scale": global_scale}
        layer = cls.compressor.compress(layer, cls.scheme)
        return layer["weight_packed"], layer["weight_scale"]

    @classmethod
    def dequantize(cls, codes, scales, global_scale):
        layer = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": global_scale}
        return cls.compressor.decompress(layer, cls.scheme)["weight"]


class TorchAO:
    kind, decoded_dtype = "multiply", "float32"
    global_from_amax = staticmethod(per_tensor_amax_to_scale)

    @staticmethod
    def quantize(x, global_scale):
        q = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=global_scale)
        return q.qdata, q.scale

    @staticmethod
    def dequantize(codes, scales, global_scale):
        return NVFP4Tensor(codes, scales, 16, torch.float32, global_scale).dequantize()


BY_RECIPE = {"modelopt": ModelOpt, "compressed_tensors": CompressedTensors, "torchao": TorchAO}


def dequantize_nf4(codes, state):
    """It decodes one long row, since bitsandbytes' AVX-512 decoder can misplace blocks that straddle rows."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return dequantize_4bit(codes, flat).reshape(state.shape)


def assert_decoded(library, ours, theirs):
    """ModelOpt decodes code 8 as +0, so only its zeros are compared without their signs."""
    ours, theirs = to_numpy(ours), to_numpy(theirs)
    assert_bits(ours + 0 if library is ModelOpt else ours, theirs)
