"""Stand-ins for the modules that trainers add to megatron-core, or that need a GPU, under the trainers' names.

They compute what transformers computes. Everything that Megatron shards is still Megatron's own.
"""

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from torch import nn


class LatentCore(nn.Module):
    """Megatron's local attention kernel cannot take keys and values of different sizes."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *args, **kwargs):
        heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        return (
            F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=self.scale)
            .permute(2, 0, 1, 3)
            .flatten(2)
        )


class LinearAttention(MegatronModule):
    def __init__(self, config, linear_attn):
        super().__init__(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.layernorm_epsilon)
        self.linear_attn = linear_attn

    def forward(self, hidden, **_):
        return self.linear_attn(self.input_layernorm(hidden).transpose(0, 1)).transpose(0, 1), None


class WithTower(MegatronModule):
    def __init__(self, language_model, tower, as_vision_model):
        super().__init__(language_model.config)
        self.language_model = language_model
        if language_model.pre_process and as_vision_model:
            self.vision_model = tower
        elif language_model.pre_process:
            self.model = nn.ModuleDict({"visual": tower})


def _norm_after(layer, name, module):
    layer.add_module(name, norm := nn.RMSNorm(layer.config.hidden_size, layer.config.layernorm_epsilon))
    module.register_forward_hook(lambda _, inputs, output: (norm(output[0]), output[1]))


def _norms_over_all_heads(attention):
    config, plain = attention.config, attention.get_query_key_value_tensors
    attention.q_layernorm = attention.k_layernorm = None
    attention.q_norm = nn.RMSNorm(config.num_attention_heads * config.kv_channels, config.layernorm_epsilon)
    attention.k_norm = nn.RMSNorm(config.num_query_groups * config.kv_channels, config.layernorm_epsilon)

    def normed(tensor, norm):
        whole = norm(tensor_parallel.gather_from_tensor_model_parallel_region(tensor.flatten(2)))
        return tensor_parallel.scatter_to_tensor_model_parallel_region(whole).view(tensor.shape)

    def tensors(*args, **kwargs):
        query, key, value = plain(*args, **kwargs)
        return normed(query, attention.q_norm), normed(key, attention.k_norm), value

    attention.get_query_key_value_tensors = tensors


def _indexer(attention, hf):
    """It is loaded and saved but never run: these sequences are so short that it would choose every token."""
    attention.wq_b = nn.Linear(hf.q_lora_rank, hf.index_n_heads * hf.index_head_dim, bias=False)
    attention.wk = nn.Linear(hf.hidden_size, hf.index_head_dim, bias=False)
    attention.k_norm = nn.LayerNorm(hf.index_head_dim)
    attention.weights_proj = nn.Linear(hf.hidden_size, hf.index_n_heads, bias=False)


def _zero_centred(norm):
    norm.forward = lambda hidden: F.rms_norm(hidden, norm.normalized_shape, 1 + norm.weight, norm.eps)


def adapt(model, flags, make_hf):
    """Give the model what its `--spec` would. `make_hf()` builds a model of transformers to take modules from."""
    plugin = flags.get("spec", [""])[0].rpartition(".")[2]
    hf = make_hf() if plugin else None
    for layer in model.decoder.layers:
        if plugin == "glm4":
            _norm_after(layer, "post_self_attn_layernorm", layer.self_attention)
            _norm_after(layer, "post_mlp_layernorm", layer.mlp)
        elif plugin == "minimax_m2":
            _norms_over_all_heads(layer.self_attention)
        elif plugin == "glm5":
            _indexer(layer.self_attention, hf.config)
        elif plugin and (linear := getattr(hf.get_decoder().layers[layer.layer_number - 1], "linear_attn", None)):
            layer.input_layernorm, layer.self_attention = IdentityOp(), LinearAttention(model.config, linear)
    if flags.get("apply_layernorm_1p"):
        model.config.hetereogenous_dist_checkpoint = True
        for norm in [module for module in model.modules() if isinstance(module, torch.nn.RMSNorm)]:
            _zero_centred(norm)
