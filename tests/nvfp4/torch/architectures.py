"""Tiny transformers models of the published architectures, whose weights NVFP4 holds exactly.

Quantizing them loses nothing, so the float model itself gives the right logits for the decoded weights.
"""

import copy

import pytest

from nvfp4.cli import main
from tests.nvfp4.torch.support import torch

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {key: value for key, value in TEXT.items() if key != "head_dim"} | {"num_key_value_heads": 4}
LATENT |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 16}
DEEPSEEK = LATENT | ROUTED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
INDEX = {"index_n_heads": 2, "index_head_dim": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "head_dim": 32}
DELTA |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED = QWEN_MOE | {"shared_expert_intermediate_size": 48}
KDA = {"linear_head_dim": 16, "linear_num_heads": 4, "mlp_layer_types": ["dense", "sparse"]}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
GEMMA4 = TEXT | {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"patch_size": 4, "image_size": 16}
QWEN_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
QWEN_VIT |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}


def seeing(text, vision=VIT, **more):
    return {"text_config": text, "vision_config": vision, **more}


# Each model_type has the name that the docs give it, and the settings of its tiny model.
ARCHITECTURES = {
    "deepseek_v3": ("DeepSeek-V3 and V3.1, Kimi K2", DEEPSEEK),
    "deepseek_v32": ("DeepSeek-V3.2", DEEPSEEK | INDEX),
    "deepseek_v4": (
        "DeepSeek-V4",
        {key: value for key, value in TEXT.items() if key != "intermediate_size"}
        | ROUTED
        | INDEX
        | {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
        | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
        | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.0},
    ),
    "gemma3": ("Gemma 3", seeing(TEXT, mm_tokens_per_image=4)),
    "gemma3_text": ("Gemma 3, text only", TEXT),
    "gemma4": (
        "Gemma 4",
        seeing(
            GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
            | {"moe_intermediate_size": 48},
            VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        ),
    ),
    "glm5_next": (
        "GLM-5 with linear attention",
        seeing(
            DEEPSEEK | INDEX | KDA | {"qk_rope_head_dim": 0, "layer_types": ["linear_attention"] * 2},
            QWEN_VIT | {"projection_intermediate_size": 32},
        ),
    ),
    "glm_moe_dsa": ("GLM-5", DEEPSEEK | INDEX),
    "gpt_oss": ("gpt-oss", TEXT | LOCAL),
    "granitemoe": ("Granite MoE", TEXT | LOCAL),
    "kimi_k25": (
        "Kimi K2.5",
        seeing(DEEPSEEK, VIT | {"pos_emb_height": 4, "pos_emb_width": 4}, projection_hidden_size=32),
    ),
    "kimi_linear": (
        "Kimi Linear",
        LATENT | KDA | {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 32}
        | {"layer_types": ["linear_attention", "full_attention"], "q_lora_rank": None},
    ),
    "llama": ("Llama", TEXT | {"attention_bias": True, "mlp_bias": True}),
    "llama4": (
        "Llama 4",
        seeing(
            TEXT | LOCAL | {"intermediate_size_mlp": 128, "interleave_moe_layer_step": 2},
            VIT | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        ),
    ),
    "llava": ("LLaVA", seeing(TEXT | {"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"})),
    "minimax_m2": ("MiniMax-M2", TEXT | LOCAL),
    "minimax_m3_vl": (
        "MiniMax-M3",
        seeing(
            TEXT | LOCAL | {"dense_intermediate_size": 128, "shared_intermediate_size": 32, "rotary_dim": 8}
            | {"mlp_layer_types": ["dense", "sparse"], "swiglu_limit": 1.0},
            projector_hidden_size=32,
        ),
    ),
    "mistral3": (
        "Mistral 3",
        seeing(TEXT | {"model_type": "mistral"}, VIT | {"model_type": "pixtral", "head_dim": 16}),
    ),
    "mixtral": ("Mixtral", TEXT | LOCAL),
    "nemotron_h": (
        "Nemotron-3 and 3.5",
        {key: value for key, value in TEXT.items() if key != "num_hidden_layers"}
        | ROUTED
        | {"hybrid_override_pattern": "ME*-", "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
        | {"ssm_state_size": 16, "chunk_size": 8, "moe_shared_expert_intermediate_size": 48}
        | {"moe_latent_size": 32, "use_mamba_kernels": False},
    ),
    "phi3": ("Phi-3 and Phi-4", TEXT),
    "qwen2_5_vl": ("Qwen2.5-VL", seeing(TEXT | MROPE, QWEN_VIT)),
    "qwen3": ("Qwen3", TEXT | {"tie_word_embeddings": True}),
    "qwen3_5": ("Qwen3.5 and 3.6", seeing(TEXT | DELTA, QWEN_VIT)),
    "qwen3_5_moe": ("Qwen3.5 and 3.6 MoE", seeing(TEXT | DELTA | SHARED, QWEN_VIT)),
    "qwen3_moe": ("Qwen3 MoE", TEXT | QWEN_MOE | {"mlp_only_layers": [0]}),
    "qwen3_next": ("Qwen3-Next", TEXT | DELTA | SHARED),
    "qwen3_vl": ("Qwen3-VL", seeing(TEXT | MROPE, QWEN_VIT)),
    "qwen3_vl_moe": ("Qwen3-VL MoE", seeing(TEXT | MROPE | QWEN_MOE, QWEN_VIT)),
}  # fmt: skip


def exact(shape):
    """Random codes, with a power of two for each 16 x 16 tile and a 6 in each of its rows and columns."""
    *experts, n, k = shape
    rows, columns = torch.arange(n)[:, None], torch.arange(k)
    codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.randint(0, 8, shape)]
    codes = torch.where(rows % 16 == columns % 16, 6, codes) * (torch.randint(0, 2, shape) * 2 - 1)
    steps = 2.0 ** torch.randint(-7, -4, (*experts, n // 16 + 1, k // 16 + 1))
    return codes * steps[..., rows // 16, columns // 16] * 2.0 ** -torch.randint(0, 2, (*experts, 1, 1))


@torch.no_grad()
def float_model(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    torch.manual_seed(0)
    settings = copy.deepcopy(ARCHITECTURES.get(model_type, ("", TEXT))[1]) | changes
    auto = (
        transformers.AutoModelForImageTextToText
        if "text_config" in settings
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
        elif parameter.ndim == 2 or (parameter.ndim == 3 and "experts" in name):
            parameter.copy_(exact(parameter.shape))
    return model.eval()


def converted(model, folder, *options):
    model.save_pretrained(folder / "floats")
    assert main(["convert", str(folder / "floats"), str(folder / "nvfp4"), "--quiet", *options]) == 0
    return folder / "nvfp4"


def save_tokenizer(folder):
    """Its words are w0 to w95."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def logits(model):
    return model(
        input_ids=torch.tensor([[5, 17, 40, 8, 71, 33]], device=model.device), use_cache=False
    ).logits


def assert_close(model, reference):
    """Each 4-bit layer rounds its input to bfloat16, and a model has a dozen or more in a row."""
    actual, expected = logits(model).cpu().float(), logits(reference).cpu()
    assert (actual - expected).norm() < 0.01 * expected.norm()
