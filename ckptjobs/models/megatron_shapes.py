"""The tensors that Megatron builds for a model, with their shapes."""

from collections.abc import Mapping

from ckptjobs.core.errors import Refusal, some
from ckptjobs.core.lazy import Lazy, Shape
from ckptjobs.models.config import Config
from ckptjobs.models.family import Family
from ckptjobs.models.megatron_args import Args

Shapes = dict[str, Shape]


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _linear(name: str, shape: Shape, bias: object = False) -> Shapes:
    return {f"{name}.weight": shape, **({f"{name}.bias": shape[:-1]} if bias else {})}


def _attention(family: Family, args: Args) -> Shapes:
    hidden, heads, groups, head = (
        args[name] for name in ("hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")
    )
    rows = (heads * (2 if args.get("attention_output_gate") else 1) + 2 * groups) * head
    shapes = _linear("linear_qkv", (rows, hidden), args["add_qkv_bias"] or args["add_bias_linear"])
    shapes |= _linear("linear_proj", (hidden, heads * head), args["add_bias_linear"])
    if family.has("self_attention.q_norm.weight"):
        shapes |= {"q_norm.weight": (heads * head,), "k_norm.weight": (groups * head,)}
    elif args["qk_layernorm"]:
        shapes |= {"q_layernorm.weight": (head,), "k_layernorm.weight": (head,)}
    if args.get("softmax_type") == "learnable":
        shapes["core_attention.softmax_offset"] = (heads,)
    return shapes


def _latent_attention(args: Args) -> Shapes:
    hidden, heads, q_rank, kv_rank = (
        args[name] for name in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    plain, rotary, value = args["qk_head_dim"], args["qk_pos_emb_head_dim"], args["v_head_dim"]
    shapes: Shapes = {
        "linear_kv_down_proj.weight": (kv_rank + rotary, hidden),
        "kv_layernorm.weight": (kv_rank,),
        "linear_kv_up_proj.weight": (heads * (plain + value), kv_rank),
        "linear_proj.weight": (hidden, heads * value),
    }
    if not q_rank:
        return shapes | {"linear_q_proj.weight": (heads * (plain + rotary), hidden)}
    shapes |= {"linear_q_down_proj.weight": (q_rank, hidden), "q_layernorm.weight": (q_rank,)}
    return shapes | {"linear_q_up_proj.weight": (heads * (plain + rotary), q_rank)}


def _indexer(config: Config) -> Shapes:
    heads, head = config.count("index_n_heads"), config.count("index_head_dim")
    return {
        "wq_b.weight": (heads * head, config.count("q_lora_rank")),
        "wk.weight": (head, config.hidden),
        "k_norm.weight": (head,),
        "k_norm.bias": (head,),
        "weights_proj.weight": (heads, config.hidden),
    }


def _linear_attention(family: Family, config: Config) -> Shapes:
    heads, head = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
    mixed = 2 * config.count("linear_num_key_heads") * config.count("linear_key_head_dim") + heads * head
    inputs = {"qkvz": mixed + heads * head, "ba": 2 * heads, "qkv": mixed, "z": heads * head, "b": heads, "a": heads}
    shapes: Shapes = {f"in_proj_{name}.weight": (rows, config.hidden) for name, rows in inputs.items()}
    shapes |= {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (head,)}
    shapes["conv1d.weight"] = (mixed, 1, config.count("linear_conv_kernel_dim"))
    shapes["out_proj.weight"] = (config.hidden, heads * head)
    shapes = {name: shape for name, shape in shapes.items() if family.has(f"self_attention.linear_attn.{name}")}
    return {"input_layernorm.weight": (config.hidden,), **_under("linear_attn.", shapes)}


def _mlp(args: Args, width: int, *experts: int) -> Shapes:
    hidden, bias = args["hidden_size"], args["add_bias_linear"]
    up, down = (*experts, 2 * width, hidden), (*experts, hidden, width)
    return _linear("linear_fc1", up, bias) | _linear("linear_fc2", down, bias)


def _mixture(args: Args) -> Shapes:
    experts, hidden = args["num_experts"], args["hidden_size"]
    shapes = _linear("router", (experts, hidden), args["add_bias_linear"])
    shapes |= _under("experts.", _mlp(args, args["moe_ffn_hidden_size"], experts))
    if args.get("moe_router_enable_expert_bias"):
        shapes["router.expert_bias"] = (experts,)
    if shared := args.get("moe_shared_expert_intermediate_size"):
        shapes |= _under("shared_experts.", _mlp(args, shared))
    if args.get("moe_shared_expert_gate"):
        shapes["shared_experts.gate_weight"] = (1, hidden)
    return shapes


def _layer(family: Family, config: Config, args: Args, sparse: bool, linear: bool, indexed: bool) -> Shapes:
    norms = [
        "pre_mlp_layernorm",
        *(name for name in ("post_self_attn_layernorm", "post_mlp_layernorm") if name in args),
    ]
    if linear and family.has("self_attention.linear_attn.A_log"):
        attention = _linear_attention(family, config)
    else:
        norms.append("input_layernorm")
        attention = _latent_attention(args) if args.get("multi_latent_attention") else _attention(family, args)
    if indexed and family.has("self_attention.wk.weight"):
        attention |= _indexer(config)
    mlp = _mixture(args) if sparse and "num_experts" in args else _mlp(args, args["ffn_hidden_size"])
    shapes: Shapes = {f"{norm}.weight": (config.hidden,) for norm in norms}
    return shapes | _under("self_attention.", attention) | _under("mlp.", mlp)


def model_shapes(family: Family, config: Config, args: Args, mtp_layers: int) -> Shapes:
    """Canonical names, without towers. The vocabulary is not padded."""
    hidden, words = config.hidden, args["vocab_size"]
    shapes: Shapes = {"embedding.word_embeddings.weight": (words, hidden), "decoder.final_layernorm.weight": (hidden,)}
    if args["untie_embeddings_and_output_weights"]:
        shapes["output_layer.weight"] = (words, hidden)
    indexed = [kind != "shared" for kind in config.per_layer("indexer_types") or [""] * config.layers]
    for number, kinds in enumerate(zip(config.sparse_layers, config.linear_layers, indexed, strict=True)):
        shapes |= _under(f"decoder.layers.{number}.", _layer(family, config, args, *kinds))
    for number in range(mtp_layers):
        own: Shapes = {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "final_layernorm")}
        own["eh_proj.weight"] = (hidden, 2 * hidden)
        own |= _under("transformer_layer.", _layer(family, config, args, config.sparse_layers[-1], False, True))
        shapes |= _under(f"mtp.layers.{number}.", own)
    return shapes


def require_shapes(tensors: Mapping[str, Lazy], shapes: Shapes, where: str, config: Config) -> None:
    if wrong := [name for name, tensor in tensors.items() if shapes.get(name, tensor.shape) != tensor.shape]:
        both = some(f"{name} ({list(tensors[name].shape)}, not {list(shapes[name])})" for name in wrong)
        cause = f"these tensors have other shapes than the config of {config.where} gives them: {both}"
        raise Refusal(where, cause, "Use the config of the model that was trained.")
