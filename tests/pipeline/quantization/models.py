"""Models that are just wide enough for every scheme, with the values on which quantisers differ."""

import torch
import transformers

from tests.helpers import tiny_model

COMPRESSED = ("fp8-dynamic", "fp8-block", "w8a16", "w4a16", "nvfp4a16", "mxfp4a16")
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE |= {"head_dim": 64, "num_hidden_layers": 1}
EXPERTS = {"moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2}
TOKENS = torch.arange(3, 40)[None]


def wide_model(model_type="llama", seed=0, dtype=torch.bfloat16, **overrides):
    return tiny_model(model_type, seed, dtype, **WIDE | overrides)


def with_hard_values(model, seed=0):
    """Rows of many sizes. Each matrix has zeros, subnormals, and multiples of a power of two, which give ties."""
    dice = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=dice) * 0.03
        if weight.ndim > 1 and weight.shape[-2] >= 128:
            limits = torch.finfo(weight.dtype)
            values *= torch.empty(*weight.shape[:-1], 1).uniform_(0.3, 2, generator=dice)
            values[..., 0, :] = 0
            values[..., 1, ::3] = -0.0
            values[..., 2, :] *= 30 * limits.tiny
            values[..., 3, :] *= 4 * limits.tiny
            values[..., 4, ::2] *= 200 * limits.tiny * limits.eps
            for row, top in enumerate([448, 127.5, 7.5, 6, 7], 5):
                steps = torch.randint(-int(4 * top), int(4 * top), weight.shape[-1:], generator=dice) / 4
                steps[::16] = top
                values[..., row, :] = steps * 2.0 ** -(4 + int(top).bit_length())
        weight.data = (values + ("norm" in name or "ln_" in name)).to(weight.dtype)
    return model.eval()


def multimodal():
    text = {"model_type": "llama", "vocab_size": 101, **WIDE}
    tower = {"model_type": "clip_vision_model", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_index=100)
    return transformers.LlavaForConditionalGeneration(config)


def stacked_experts():
    """Qwen3-VL-MoE, which saves each layer's experts in two tensors."""
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    text = {"vocab_size": 101, "rope_parameters": rotary, **WIDE, **EXPERTS, "moe_intermediate_size": 384}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=tower | {"deepstack_visual_indexes": [0]})
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits
