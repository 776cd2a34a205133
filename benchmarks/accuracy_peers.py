"""Quantizes a model's weights by one method of llm-compressor or ModelOpt, for `benchmarks.accuracy`.

It needs llmcompressor==0.15.0 and nvidia-modelopt==0.49.0, which pin versions of their own.
"""

import argparse
import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from nvfp4.torch._text import windows


def llm_compressor(observer: str, gptq: bool, model: Any, batches: Any, folder: Path) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    scheme.weights.observer = observer
    recipe = (GPTQModifier if gptq else QuantizationModifier)(config_groups={"0": scheme}, ignore=["lm_head"])
    data = batches and torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in batches])
    oneshot(model=model, recipe=recipe, dataset=data)
    model.save_pretrained(folder, save_compressed=True)


@torch.compile(dynamic=True)
def _round_blocks(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    y = x.float() / torch.where(scales == 0, 1, scales)
    step = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
    return ((y / step).round() * step).clamp(-6, 6) * scales


def _static_fake_quant(x: Any, amax: Any, global_amax: Any, _: bool, largest: float, dtype: Any) -> Any:
    """Stands in for ModelOpt's Triton kernel, which rounds blocks under given scales and needs a GPU."""
    from modelopt.torch.quantization.tensor_quant import scaled_e4m3_impl

    scales = scaled_e4m3_impl(amax.float() / 6, global_amax.float() * (448 / largest) / 6)
    return _round_blocks(x.reshape(-1, 16), scales.reshape(-1, 1)).view(x.shape).to(dtype or x.dtype)


def modelopt(algorithm: Any, model: Any, batches: Any, folder: Path) -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    if model.device.type == "cpu":
        kernels = SimpleNamespace(IS_AVAILABLE=True, static_blockwise_fp4_fake_quant=_static_fake_quant)
        mtq.tensor_quant.triton_kernel = kernels
    config = copy.deepcopy(mtq.NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG) | {"algorithm": algorithm}
    config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})

    def calibrate(model: Any) -> None:
        for ids in batches or ():
            model(ids.to(model.device), use_cache=False, logits_to_keep=1)

    export_hf_checkpoint(mtq.quantize(model, config, calibrate), export_dir=folder)


_LOCAL_HESSIAN = {"method": "local_hessian", "fp8_scale_sweep": True}
_LAYERWISE = {"layerwise": {"enable": True}}  # ModelOpt recommends this for both calibrated methods.
# Each method has its function, and whether it is calibrated.
METHODS = {
    "llm-compressor-mse": (partial(llm_compressor, "nvfp4_expanded_mse", False), False),
    "modelopt-mse": (partial(modelopt, {"method": "mse", "fp8_scale_sweep": True}), False),
    "llm-compressor-imatrix-gptq": (partial(llm_compressor, "nvfp4_expanded_imatrix", True), True),
    "modelopt-local-hessian": (partial(modelopt, _LOCAL_HESSIAN | _LAYERWISE), True),
    "modelopt-local-hessian-gptq": (
        partial(modelopt, [_LOCAL_HESSIAN, {"method": "gptq"} | _LAYERWISE]),
        True,
    ),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", choices=METHODS, required=True)
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    quantize, calibrated = METHODS[options.method]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
    quantize(model, windows(options.calibrate, options.model) if calibrated else None, options.folder)


if __name__ == "__main__":
    main()
