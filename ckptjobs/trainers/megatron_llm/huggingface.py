"""A Megatron-LLM model as a Llama or a Mistral: its names, its padded vocabulary, and its args beside the origin's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptjobs.core.errors import Refusal, log
from ckptjobs.engine import receipt
from ckptjobs.formats import pickles
from ckptjobs.hf.origin import RIGHT_ORIGIN, Origin
from ckptjobs.hf.weights import vocabulary
from ckptjobs.hf.weights.matching import Found
from ckptjobs.models.families import family_of
from ckptjobs.models.model import Args, Model
from ckptjobs.models.training.state import State
from ckptjobs.trainers.megatron import checks
from ckptjobs.trainers.megatron_llm.files import RankFiles
from ckptjobs.trainers.own_names import renaming
from ckptjobs.trainers.own_names.naming import Variant, shipped
from ckptjobs.trainers.save import Save
from ckptjobs.trainers.trainer import Selection

_AS_IN_MEGATRON = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "layernorm_epsilon"),
    "apply_residual_connection_post_layernorm",
)
_NOT_IN_LLAMA = {
    "parallel_attn": "attention and the MLP side by side, as in Falcon",
    "use_post_ln": "norms after each block",
}
_ROTARY = 1
"""The value of `PositionEmbeddingType.rotary`."""
_OWN_TOKENS = ("<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>")


def find(state: State, saved: RankFiles, save: Save, origin: Origin, selection: Selection) -> Found:
    naming, args, where = shipped("megatron_llm"), saved.ranks[0].args, save.folder
    renaming.require_model_type(naming, origin, where)
    _require_llamas_layer(saved)
    expected = Model(*family_of(origin.config, origin.name)).args
    differences = checks.check(_as_megatrons(args), expected, str(where), origin.name, may_be_whole=False)
    if _was_reverted(saved, save):
        log.info("%s: its receipt shows that its rotary rows are in Hugging Face's order already", where)
        naming = replace(naming, model_types=dict.fromkeys(naming.model_types, Variant()))
    found = renaming.find(naming, state, origin, "", selection.drop, where)
    words = origin.vocab_size or expected["vocab_size"]
    if not origin.vocab_size and (vocabulary.rows_in(state.weights) or 0) > words:
        differences += _added_tokens(args, words)
    return replace(found, state=vocabulary.trimmed(found.state, words), prefix=None, differences=differences)


def _require_llamas_layer(saved: RankFiles) -> None:
    first = saved.ranks[0]
    first.require_grouped_rows()
    for name, what in _NOT_IN_LLAMA.items():
        if first.args.get(name):
            raise Refusal(first.path, f"it was trained with {name}: {what}, which the origin lacks", RIGHT_ORIGIN)


def _as_megatrons(args: Mapping[str, Any]) -> Args:
    """Under NVIDIA's names. The importer saves few args, and an absent one says nothing."""
    same = {name: args[name] for name in _AS_IN_MEGATRON if args.get(name) is not None}
    same["group_query_attention"] = True
    same["num_query_groups"] = args.get("num_attention_heads_kv") or args.get("num_attention_heads")
    same["rotary_base"] = args.get("rope_theta")
    if "glu_activation" in args:
        same["swiglu"] = args["glu_activation"] == "swiglu"
    if "use_rms_norm" in args:
        same["normalization"] = "RMSNorm" if args["use_rms_norm"] else "LayerNorm"
    if "tie_embed_logits" in args:
        same["untie_embeddings_and_output_weights"] = not args["tie_embed_logits"]
    if "position_embedding_type" in args:
        same["position_embedding_type"] = "rope" if _is_rotary(args["position_embedding_type"]) else "learned_absolute"
    if "rope_scaling_factor" in args:
        same["rotary_seq_len_interpolation_factor"] = args["rope_scaling_factor"]
        same |= {"use_rope_scaling": False, "rotary_scaling_factor": None}
    if "sliding_window_size" in args:
        window = args["sliding_window_size"]
        same["window_size"] = [window - 1, 0] if type(window) is int else None
    return same


def _is_rotary(kind: object) -> bool:
    """The trainer saves a member of an enum, and the importer its name."""
    if isinstance(kind, pickles.Foreign):
        return kind.args[-1:] in ((_ROTARY,), ("rotary",))
    return kind == "rotary"


def _was_reverted(saved: RankFiles, save: Save) -> bool:
    """Whether these files are the output of `permute-qkv --revert`."""
    made = receipt.read(save.root) if save.root else None
    return bool(made and made.details.get("rotary_rows") == "halves" and saved.name_of(saved.ranks[0]) in made.files)


def _added_tokens(args: Mapping[str, Any], words: int) -> list[str]:
    """The trainer's SentencePiece tokenizer appends tokens of its own, whose rows lie among the padding."""
    if args.get("tokenizer_type") != "SentencePieceTokenizer":
        return []
    count = len(_OWN_TOKENS) if args.get("new_tokens") else 0
    if type(args.get("vocab_extra_ids")) is int:
        count += args["vocab_extra_ids"]
    if isinstance(args.get("vocab_extra_ids_list"), str) and args["vocab_extra_ids_list"]:
        count += len(args["vocab_extra_ids_list"].split(","))
    if not count:
        return []
    return [
        f"the run's tokenizer added up to {count} tokens, by its new_tokens and vocab_extra_ids "
        f"(--vocab-size {words + count} keeps their rows, and --vocab-size {words} cuts them off)"
    ]
