"""Files with ModelOpt's names whose bytes are arranged in another way."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import nvfp4
from nvfp4.cli import main
from tests.nvfp4.checkpoints import builders as b
from tests.support import assert_bits, assert_same_tensor

NAME = "model.diffusion_model.blocks.0.fc"


def tiled(scales):
    """cuBLAS's 128x4 layout, from its formula."""
    across = -(-scales.shape[1] // 4)
    out = np.zeros((-(-len(scales) // 128) * 128, 4 * across), scales.dtype)
    r, c = np.indices(scales.shape)
    out.reshape(-1)[512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return out


def rearranged(q, high_first=True):
    tensors = b.stored(NAME, q)
    codes = q.codes % 16 * 16 + q.codes // 16 if high_first else q.codes
    return tensors | {f"{NAME}.weight": codes, f"{NAME}.weight_scale": tiled(tensors[f"{NAME}.weight_scale"])}


def saved(folder, tensors, mark=None, settings=None, **metadata):
    if mark == "tensor":
        tensors = tensors | {f"{NAME}.comfy_quant": np.frombuffer(json.dumps(settings).encode(), np.uint8)}
    elif mark:
        metadata["_quantization_metadata"] = json.dumps({"layers": {mark: settings}})
    save_file(tensors, folder / "image.safetensors", metadata)
    return folder / "image.safetensors"


MARKS = ["tensor", NAME, "blocks.0.fc"]


@pytest.mark.parametrize("shape", [(128, 64), (144, 80)])
@pytest.mark.parametrize("mark", MARKS)
def test_a_marked_file(tmp_path, rng, capsys, shape, mark):
    q = b.quantized(rng, "modelopt", *shape)
    file = saved(tmp_path, rearranged(q), mark, {"format": "nvfp4"})
    assert_same_tensor(nvfp4.open_checkpoint(file)[NAME], q)
    report = b.audit(file, capsys)
    assert report["ok"] and not report["notes"]


@pytest.mark.parametrize(
    ("format", "tile", "dtype"), [("mxfp8", (1, 32), "uint8"), ("float8_e4m3fn", (40, 96), "float32")]
)
def test_eight_bit_layers(tmp_path, rng, format, tile, dtype):
    tensors, values = b.fp8(rng, NAME, (40, 96), tile, dtype=dtype)
    if format == "mxfp8":
        tensors[f"{NAME}.weight_scale"] = tiled(tensors[f"{NAME}.weight_scale"])
    assert_bits(nvfp4.open_checkpoint(saved(tmp_path, tensors, NAME, {"format": format}))[NAME], values)


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("settings", [{"format": "convrot_w4a4"}, {"format": "nvfp4", "convrot": True}])
def test_other_formats_are_refused(tmp_path, rng, mark, settings):
    file = saved(tmp_path, rearranged(b.quantized(rng, "modelopt", 128, 64)), mark, settings)
    with pytest.raises(ValueError, match=r"ComfyUI's format .*convrot.* not supported"):
        nvfp4.open_checkpoint(file)[NAME]


def test_an_unmarked_file_takes_the_caller_s_word(tmp_path, rng, capsys):
    q = b.quantized(rng, "modelopt", 144, 80)
    file = saved(tmp_path, rearranged(q))
    with pytest.raises(ValueError, match=r"look swizzled.*convention='comfyui'"):
        nvfp4.open_checkpoint(file)[NAME]
    assert_same_tensor(nvfp4.open_checkpoint(file, convention="comfyui")[NAME], q)
    assert main(["audit", str(file)]) == 1 and main(["audit", str(file), "--convention", "comfyui"]) == 0
    with pytest.raises(ValueError, match="convention='comfy' is unknown"):
        nvfp4.open_checkpoint(file, convention="comfy")
    file = saved(tmp_path, rearranged(b.quantized(rng, "modelopt", 128, 64)))
    assert [note["kind"] for note in b.audit(file, capsys)["notes"]] == ["unmarked"]


@pytest.mark.parametrize("convention", ["modelopt", "modelopt-swizzled"])
def test_modelopt_s_own_mark_does_not_tell_the_arrangement(tmp_path, rng, convention):
    q = b.quantized(rng, "modelopt", 128, 64)
    tensors = b.stored(NAME, q) if convention == "modelopt" else rearranged(q, high_first=False)
    file = saved(
        tmp_path, tensors, NAME, {"format": "nvfp4"}, quantization_config='{"quant_method": "modelopt"}'
    )
    with pytest.raises(ValueError, match="does not record whether it swizzled"):
        nvfp4.open_checkpoint(file)[NAME]
    assert_same_tensor(nvfp4.open_checkpoint(file, convention=convention)[NAME], q)
