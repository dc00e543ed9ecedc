"""Convert a Hugging Face folder to a DCP checkpoint, under the names that the model has in memory."""

import re

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.core.lazy import Lazy
from ckptjobs.core.options import Folder, Force, JobOptions
from ckptjobs.core.plan import Plan, alone
from ckptjobs.formats import dcp_writer
from ckptjobs.models import fp8
from ckptjobs.trainers import runs
from ckptjobs.trainers.huggingface import folder as hf
from ckptjobs.trainers.huggingface import origins
from ckptjobs.trainers.huggingface.expected import Target, is_derived

PLAIN_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
"""These have the same names on disk and in memory. Knowing that saves the seconds that transformers takes to start."""

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PROJECTIONS = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]


class Options(JobOptions):
    input_dir: Folder
    """The Hugging Face folder."""
    output_dir: Folder
    """Where the DCP folder goes."""
    prefix: str = ""
    """What to put before each name: `model.` for `dcp.load({"model": state_dict}, ...)`."""
    force: Force = False
    """Replace the output, once the new one is whole."""
    trust_remote_code: bool = False
    """Let the model's own Python code run, where only that can say which tensors it has."""


def _plainly_whole(model: hf.Model, tensors: dict[str, Lazy]) -> dict[str, Lazy] | None:
    """The tensors of a model of a plain class, if nothing is missing or left over."""
    config, layers = model.config, model.config.get("num_hidden_layers")
    if config.get("architectures") not in [[name] for name in PLAIN_CLASSES] or "auto_map" in config:
        return None
    if config.get("tie_word_embeddings") and _EMBEDDING in tensors:
        tensors = {_HEAD: tensors[_EMBEDDING]} | tensors
    in_layer = {name.split(".", 3)[3] for name in tensors if re.match(r"model\.layers\.[0-9]+\.", name)}
    needed = {f"{name}.weight" for name in (*_PROJECTIONS, "input_layernorm", "post_attention_layernorm")}
    if not (isinstance(layers, int) and layers <= len(tensors) and needed <= in_layer) or any(
        map(is_derived, tensors, tensors.values())
    ):
        return None
    inner = (f"model.layers.{layer}.{name}" for layer in range(layers) for name in in_layer)
    return tensors if tensors.keys() == {_EMBEDDING, _HEAD, "model.norm.weight", *inner} else None


def _in_memory(model: hf.Model, stored: dict[str, Lazy], trust_remote_code: bool) -> dict[str, Lazy]:
    architecture = Target(model, trust_remote_code).require_architecture()
    tensors, wanted = architecture.to_memory(stored), architecture.in_memory
    for copy, kept in architecture.tied.items():
        if (shared := tensors.get(kept, tensors.get(copy))) is not None:
            tensors = {copy: shared, kept: shared} | tensors
    fix = f"Check that its {hf.CONFIG} and its weights belong together."
    if wrong := [
        f"{n} ({list(t.shape)}, not {list(wanted[n])})" for n, t in tensors.items() if wanted.get(n, t.shape) != t.shape
    ]:
        raise Refusal(model.name, f"these tensors do not have the model's shapes: {some(wrong)}", fix)
    if missing := [name for name in wanted if name not in tensors and not architecture.may_lack(name)]:
        raise Refusal(model.name, f"it lacks these tensors of the model: {some(missing)}", fix)
    tensors = {name: tensor for name, tensor in tensors.items() if name in wanted or not is_derived(name, tensor)}
    if spare := sorted(tensors.keys() - wanted.keys(), key=natural):
        log.info("transformers builds no place for these, so they keep their names on disk: %s", some(spare))
    return tensors


def plan(options: Options) -> Plan:
    model = origins.open_model(options.input_dir)
    source = runs.Save(model.folder).source()
    stored = fp8.dequantized(model.require_tensors("there is nothing to convert"), model.config, model.name)
    if model.quantized and fp8.block_of(model.config, model.name) is None:
        raise Refusal(model.name, "it is quantised, and not as block FP8", "Use the model's unquantised weights.")
    tensors = _plainly_whole(model, stored) or _in_memory(model, stored, options.trust_remote_code)
    outer = tuple(filter(None, options.prefix.split(".")))
    paths = {".".join((*outer, name)): (*outer, name) for name in sorted(tensors, key=natural)}
    files = dcp_writer.files({key: tensors[path[-1]] for key, path in paths.items()}, paths=paths)
    return Plan(source, alone(files), [dcp_writer.FILES])
