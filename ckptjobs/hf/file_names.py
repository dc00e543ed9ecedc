"""What the files in a model's or a trainer's folder are, by their names alone."""

import re

from ckptjobs.engine import receipt

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
QUANTIZER_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
MODULE_LIST = "modules.json"
"""sentence-transformers lists here the folders of the layers that follow the transformer."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.DOTALL)


VOCABULARY = _any_of(
    r"tokenizer\.(json|bin|model(\.v\w+)?)|tekken\.json|vocab\.(json|txt|bin|model)|(source|target)\.spm",
    r"(spiece|spm|sentencepiece(\.bpe)?|tiktoken|ice_text)\.model|[^/]*\.tiktoken",
)
TOKENIZER = _any_of(
    VOCABULARY.pattern,
    r"(tokenizer_config|special_tokens_map|added_tokens|normalizer|\w+_vocab)\.json|merges\.txt|bpe\.codes",
)
TEMPLATE = _any_of(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja")
PROCESSOR = _any_of(r"((video_)?pre)?processor_config\.json")
SENTENCE_TRANSFORMER = _any_of(r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json")
CARD = _any_of(r"(README|LICEN[CS]E|NOTICE|USE_POLICY|MODEL_LICENSE)[\w.-]*")
VOICES = "spk_dict.pt"

NEEDED = _any_of(
    *(kind.pattern for kind in (TOKENIZER, TEMPLATE, PROCESSOR, SENTENCE_TRANSFORMER)),
    *map(re.escape, (GENERATION_CONFIG, VOICES, *QUANTIZER_FILES)),
    r"audio_tokenizer_config\.json",
)
"""The files besides the weights and the config that a loader or a server opens."""

WEIGHT_SUFFIXES = (
    *("safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack", "ot", "onnx", "onnx_data"),
    *("gguf", "ggml", "tflite", "mlmodel", "nemo", "distcp", "pdparams"),
)
WEIGHT_FILE = _any_of(rf"(?!({NEEDED.pattern})$).*\.({'|'.join(WEIGHT_SUFFIXES)})(\.index(\.\w+)?\.json)?")

_SHARD = r"(\.(fp|bf)[0-9]+)?(-[0-9]+-of-[0-9]+)?(\.(fp|bf)[0-9]+)?"
SAME_MODEL = _any_of(
    rf"(pytorch_|openvino_|adapter_)?model{_SHARD}\.(safetensors|bin)|consolidated[\w.-]*\.(safetensors|pth)",
    r".*\.distcp|(shard-[0-9]+-model|model_world_size|pytorch_model_fsdp).*|.*_states\.pt",
)
"""Of the weight files, those that hold the model itself: whole, or in a trainer's shards."""
SAME_MODEL_FOLDER = _any_of(
    r"original|onnx|openvino|coreml|metal|gguf",
    r"huggingface|lora_adapter|sharded|zero|pytorch_model(_fsdp_[0-9]+|_[0-9]+)?|mp_rank_\w+",
)
TORCH_WEIGHTS = _any_of(r".*\.(safetensors|bin|pt|pth|ckpt|distcp)")
"""Only other frameworks read the remaining weight files, which are exports of the model."""

HEADS = _any_of(r"(value_head|v_head|sparse_linear|colbert_linear)\.(safetensors|bin|pt)")
"""Small layers that their libraries load from beside the model, under these names."""

TRAINER_STATE = _any_of(
    r"(training_args|trainer_state|train_state|latest|scaler|sampler|random_states|custom_checkpoint)([_.].*)?",
    r"(\w+_)?(optim(izer)?|scheduler|rng|extra_state|data_?loader)s?([_.-].*)?",
    r"(dl_state_dict|fqn_to|zero_to)_.*|fsdp_config\.json|(common|meta|data|step(_[0-9]+)?)\.pt",
    r"train|rollout|critic|ref|reference|\.metadata",
)
"""What a trainer keeps in a save for itself. RL trainers keep their critic and reference models there too."""

LOGS = _any_of(
    r"(wandb|runs|logs?|\w+_logs?|tensorboard\w*|tb|mlruns|swanlog|trackio|profiler?)",
    r"events\.out\..*|.*\.(log|out|err)|\w*log(ging|s)?\.(txt|jsonl?)|(all|train|eval)_results\.json",
)
SAVE = _any_of(
    r"(iter|step|global_step|checkpoint|ckpt|epoch|ep)?[-_=]?[0-9]+([-_.].*)?(?<![A-Za-z])",
    r"release|checkpoints|tmp-checkpoint-[0-9]+|global_step[0-9]+_universal|.*\.ckptjobs",
)
"""Folders of other saves."""

_TRAINERS_MARK = _any_of(
    r"(training_args|trainer_state|optimizer|scheduler|rng_state|random_states|latest|fsdp_config)([_.].*)?",
    r"\.metadata|.*\.distcp|(checkpoint|global_step|step|iter)[-_]?[0-9]+|(model_world_size|mp_rank|shard)[-_].*",
    r"pytorch_model_fsdp.*|fqn_to_.*|args\.json",
    LOGS.pattern,
)
_PRIVATE = _any_of(
    r"\..*|__pycache__|.*\.(pkl|pickle|pyc)|training_args\..*",
    LOGS.pattern,
    *map(re.escape, (receipt.NAME, ADAPTER_CONFIG)),
)


def is_trainers_folder(names: list[str]) -> bool:
    return any(map(_TRAINERS_MARK.fullmatch, names))


def is_private(name: str) -> bool:
    """Never copied, from any folder. These hold tokens and keys, or would make the output look like something else."""
    return bool(_PRIVATE.fullmatch(name))
