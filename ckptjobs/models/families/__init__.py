"""The model families, by the `model_type` of their Hugging Face configs."""

from collections.abc import Mapping
from typing import Any

from ckptjobs.core.errors import Refusal
from ckptjobs.models.config import Config
from ckptjobs.models.families import deepseek, glm, llama, qwen
from ckptjobs.models.family import Family

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "minimax_m2": llama.MINIMAX_M2,
    "gpt_oss": llama.GPT_OSS,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_vl": qwen.QWEN3_VL,
    "qwen3_next": qwen.QWEN3_NEXT,
    "qwen3_5_text": qwen.QWEN3_5_TEXT,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE_TEXT,
    "qwen3_5": qwen.QWEN3_5,
    "qwen3_5_moe": qwen.QWEN3_5_MOE,
    "mimo": qwen.MIMO,
    "glm4": glm.GLM4,
    "glm4_moe": glm.GLM4_MOE,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "kimi_k2": deepseek.KIMI_K2,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "deepseek_v32": deepseek.DEEPSEEK_V32,
    "glm_moe_dsa": deepseek.GLM_MOE_DSA,
}


def family_of(config: Mapping[str, Any], where: str) -> tuple[Family, Config]:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        fix = f"The known families are {', '.join(sorted(FAMILIES))}."
        raise Refusal(where, f"its model_type is {kind!s:.80}, for which we know no Megatron layout", fix)
    return FAMILIES[kind], Config(config, FAMILIES[kind].defaults, where)
