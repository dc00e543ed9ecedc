"""Prints families.md from the families and the tests' tables: `python -m docs.families > docs/families.md`."""

from ckptjobs.models.families import model_types, shipped
from tests.trainers.megatron.bridge.models import BRIDGED
from tests.trainers.megatron.models import MODELS

INTRODUCTION = """\
# Megatron model families

These {count} model types convert in both directions. The family is the `model_type` in the Hugging Face config, and
`ckptjobs families` lists them. For another, [write a family file](adding-a-family.md). Sources other than Megatron need
no family. `docs/families.py` writes this page from the families and the tests' tables.

MTP marks rules for multi-token-prediction layers. "No origin" marks a family whose config can be
[worked out from the run](megatron.md#a-run-with-no-origin). That of a model with towers or with its own code cannot,
nor can that of a run which slime saved in its own [layout](#layouts).

| `model_type` | family | MTP | no origin | proof |
|---|---|---|---|---|"""

ENDING = """\
## The proofs

Each runs in `make test` on CPU ranks, with a tiny model whose norms and biases are random too.

- **Logits.** On four ranks, megatron-core 0.16.1 loads what we write and gives transformers' logits. It then saves the
  model in both formats, and both convert to transformers' bits. Dense models run at TP 2 with PP 2, and mixtures at
  EP 2 with either. Plain torch stands in for slime's own modules and for the kernel of latent attention. The logits
  cover no tower, indexer or MTP layer; in slime's layout, tests spell out the last two.
- **Bridge.** On two ranks at each degree named, Megatron-Bridge imports the model by its own mapping, and megatron-core
  0.21.0 saves it in both formats. Both convert to transformers' values, and what we write loads as the values that
  Bridge imported. Empty classes stand in for Transformer Engine, so nothing is computed.

## Layouts

- Qwen3-Next, Qwen3.5, Qwen3-VL, DeepSeek-V3.2 and GLM-MoE-DSA are read in slime's layout and in Megatron's own, which
  Bridge uses. They are written in slime's. To write Megatron's own, pass `--family` a file such as this one, with
  whichever of `own_delta_net`, `own_tower`, `own_indexer` and `paired` (two Megatron layers for one) apply:

  ```yaml
  extends: qwen3_5
  values: {own_delta_net: true, own_tower: true, paired: true}
  ```

- Megatron's own gated delta net and the Muse models store a norm minus 1. That norm is computed and written in float32,
  and the receipt says under `computed` whether each is exact. Their optimizer cannot move to another trainer.
- Gemma 1 to 3, Nemotron, Qwen3-Next, Qwen3.5, Qwen4-Exp, MiniMax-M3 and Muse are zero-centred on both sides, so they
  need `--apply-layernorm-1p`. All others refuse it.
- Experts are written one by one, or stacked if the origin's weights have them so.
- Megatron holds only the thinker of an Omni model. Fill the talker from the origin, or drop it.
- GLM-5-Next's MTP layer must be dropped: Megatron trains hyper-connections there that Hugging Face has no place for.

## Families of Megatron-Bridge that are not here

- `step3p5` and `step3p7`: on megatron-core 0.21, Bridge repeats each head's one gate row to the head's size. Training
  makes those rows differ, so no export would be exact.
- `nemotron_h_omni`, and its older names: its RADIO tower is made of Megatron's layers, and has no rules.
- `ernie4_5_vl_moe`: its two pools of experts share one numbering in Hugging Face, which no rule can say.
- `megatron-bert`: it is an encoder, whose layers and padded output bias the readers and writers do not know.
- `bailing_moe_v2`, `ernie5_5_moe`, `kimi_k3`, `llada`, `minicpmo`, `nemotron-nas` and Nemotron-Labs Diffusion:
  transformers does not have them built in."""


def proofs(kind):
    tinies = [tiny for tiny in MODELS.values() if (tiny.called or tiny.kind) == kind]
    found = {f"logits as `{tiny.kind}`" if tiny.called else "logits": None for tiny in tinies}
    bridged = [model for model in BRIDGED.values() if model.kind == kind]
    if bridged:
        degrees = [name.upper() for name in ("tp", "pp", "ep") if any(name in model.degrees for model in bridged)]
        found[f"Bridge {bridged[0].release} at {', '.join(degrees)}"] = None
    return list(found)


def row(kind):
    family = shipped(kind)
    marks = ["yes" if has else "" for has in (any(place.mtp for place in family.places), family.architecture)]
    return f"| {' | '.join([f'`{kind}`', family.name, *marks, '; '.join(proofs(kind))])} |"


def page():
    return "\n".join([INTRODUCTION.format(count=len(model_types())), *map(row, model_types()), "", ENDING, ""])


if __name__ == "__main__":
    print(page(), end="")
