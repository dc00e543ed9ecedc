"""Loading a Hugging Face folder as a user would, and running it once."""

from typing import Any

import torch

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, log, some
from ckptjobs.hf import file_names
from ckptjobs.hf import folder as hf
from ckptjobs.hf.local_files import on_disk
from ckptjobs.hf.modeling import architecture


def _inputs(model: Any) -> dict[str, torch.Tensor] | None:
    if model.main_input_name == "input_ids":
        tokens = torch.arange(8)[None] % model.get_input_embeddings().weight.shape[0]
        return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    size = getattr(model.config, "image_size", None)
    if model.main_input_name == "pixel_values" and isinstance(size, int):
        return {"pixel_values": torch.ones(1, getattr(model.config, "num_channels", 3), size, size, dtype=model.dtype)}
    return None


def forward_faults(folder: hf.ModelFolder, trust_remote_code: bool) -> list[str]:
    """Unlike all else here, this takes the model's size in memory."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with architecture.refusing(folder.name, "transformers cannot build this model", f"Fix its {file_names.CONFIG}."):
        kind = architecture.model_class(folder, trust_remote_code)
    try:
        with architecture.refusing(folder.name, "transformers cannot load and run it", ""), torch.no_grad():
            as_saved = {"torch_dtype" if architecture.IS_VERSION_4 else "dtype": "auto"}
            with on_disk(folder.folder, storage.files_under(folder.folder)) as stored:
                model, report = kind.from_pretrained(stored, output_loading_info=True, **as_saved)
            if spare := report["unexpected_keys"]:
                log.info("%s: transformers does not use %s", folder.name, some(sorted(spare)))
            if absent := report["missing_keys"]:
                return [f"transformers finds no weights for {some(sorted(absent))}"]
            if (inputs := _inputs(model)) is None:
                log.warning("%s: loaded but not run, as we cannot make up its %s", folder.name, model.main_input_name)
                return []
            result = model.to(device)(**{name: tensor.to(device) for name, tensor in inputs.items()})[0]
    except Refusal as failure:
        return [failure.cause]
    log.info("%s: loaded, and ran on the %s", folder.name, "GPU" if device == "cuda" else "CPU")
    return [] if result.isfinite().all() else ["a forward pass gives NaN or infinite values"]
