"""The pipeline's first steps: opening a checkpoint, choosing its origin, and finding the model under its names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptjobs import storage
from ckptjobs.core.errors import Refusal, log
from ckptjobs.core.options import BestOrFinal
from ckptjobs.core.patterns import Patterns
from ckptjobs.engine.receipt import Iteration
from ckptjobs.hf.folder import ModelFolder
from ckptjobs.hf.origin import Origin, open_model
from ckptjobs.hf.run_files import RunFiles
from ckptjobs.hf.weights import vocabulary
from ckptjobs.hf.weights.adapter_config import LoraChoice
from ckptjobs.models import lora
from ckptjobs.models.families import model_types
from ckptjobs.models.training.state import Tensors
from ckptjobs.pipeline import extra_weights, window
from ckptjobs.pipeline.lora.base import AdapterBase
from ckptjobs.pipeline.model import TrainedModel
from ckptjobs.pipeline.options import Conversion
from ckptjobs.storage.location import Location
from ckptjobs.trainers import runs
from ckptjobs.trainers.deepspeed import tags
from ckptjobs.trainers.huggingface.trainer import HUGGING_FACE, ModelCheckpoint
from ckptjobs.trainers.megatron.trainer import MegatronCheckpoint
from ckptjobs.trainers.trainer import Checkpoint, Selection, Trainer

if TYPE_CHECKING:
    from ckptjobs.hf.hub import HubModel

Input = tuple[Trainer, Checkpoint]


def open_input(conversion: Conversion, accepted: Sequence[Trainer] = ()) -> Input:
    """`accepted` are the trainers that the job reads, if not all."""
    if conversion.tag is not None and conversion.iteration is not None:
        raise Refusal("--tag", "--iteration chooses a save too", "Give one of them.")
    folder = conversion.input_dir if conversion.tag is None else tags.named(conversion.input_dir, conversion.tag)
    on_hub = _on_hub(folder)
    return runs.open_for_job(on_hub.download() if on_hub else folder, conversion.iteration, accepted)


def open_window(conversion: Conversion, last: int, every: int | None) -> list[Input]:
    """The run's saves up to the one that `open_input` takes."""
    trainer, end = open_input(conversion)
    saves = runs.saves(end.save.root or conversion.input_dir)
    chosen = window.window(saves, end.save, last, every)
    window.require_full(chosen, saves, last, every)
    for save in chosen[:-1]:
        runs.require_no_twin(save)
    return [*(runs.open_for_job(window.same_part(save, end.save), None) for save in chosen[:-1]), (trainer, end)]


def open_any(path: Location, iteration: Iteration | BestOrFinal | None = None, *, values: bool = True) -> Input:
    """For a tool. Without `values`, the weights of a model on the Hub are not downloaded."""
    on_hub = _on_hub(path)
    if on_hub and not values and iteration is None and on_hub.headers:
        return HUGGING_FACE, ModelCheckpoint(runs.at(on_hub.folder), on_hub.headers)
    return runs.open_any(on_hub.download() if on_hub else path, iteration)


def _on_hub(path: Location) -> "HubModel | None":
    """`org/name` is a Hub id unless `org` is a folder here."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", str(path)) or storage.exists(Path(str(path).partition("/")[0])):
        return None
    from ckptjobs.hf.hub import HubModel

    return HubModel(str(path))


def read(checkpoint: Checkpoint, conversion: Conversion, is_served: bool, known: Origin | None = None) -> TrainedModel:
    """`is_served` is the target's. `known` is another input's origin, which is shared if this one has the same."""
    selection = conversion.selection(is_served)
    run = checkpoint.run_files(selection)
    origin = _origin(checkpoint, conversion, selection, run)
    if known and (known.folder, known.config, known.vocab_size) == (origin.folder, origin.config, origin.vocab_size):
        origin = known
    choice = extra_weights.Choice(Patterns(conversion.leave_behind), Patterns(conversion.carry) if is_served else None)
    carried = _carried(checkpoint, origin, choice, conversion.lora)
    found = checkpoint.find_model(origin, selection)
    if found.prefix is not None:
        found = replace(found, details={"prefix": found.prefix, **found.details})
    model = TrainedModel(
        **vars(found),
        checkpoint=checkpoint,
        selection=selection,
        opened_origin=origin,
        origin=origin,
        run=run,
        carried=carried,
        fill=conversion.fill_patterns(),
    )
    return model.with_details({"origin_commit": origin.model.commit})


def as_found(checkpoint: Checkpoint, origin: Origin, prefix: str | None = None) -> Tensors:
    """For looking at a model: its tensors under the origin's names on disk, whether or not they fit the origin."""
    if checkpoint.format in ("hf", "peft"):
        return checkpoint.state.weights
    found = checkpoint.find_model(origin, Selection(prefix))
    beside = {name: checkpoint.state.weights[name] for name in found.beside}
    return {**found.to_disk(found.state, origin).weights, **beside}


def named_origin(checkpoint: Checkpoint, name: str, trust_remote_code: bool = False) -> Origin:
    """For looking at a model: this origin, with the size of the run's vocabulary."""
    model, run = open_model(name), checkpoint.run_files(Selection())
    return Origin(model, trust_remote_code, _trained_vocab_size(checkpoint, run, model))


def _origin(checkpoint: Checkpoint, conversion: Conversion, selection: Selection, run: RunFiles) -> Origin:
    """The origin that the user named, or else the model that the trainer described beside its weights."""
    name, base = conversion.origin_hf_dir, _adapter_base(checkpoint, run, conversion.lora_choice())
    model = open_model(name, base.revision_of(name) if base else None) if name else None
    if model is not None:
        _require_no_rival(model, selection)
    elif not selection.model_type:
        model = base.instead_of(run.model) if base else run.model
    model = model or checkpoint.derived_model(selection, conversion.vocab_size)
    if model is None:
        cause = "it has no config.json of a Hugging Face model, and no origin was named"
        raise Refusal(checkpoint.save.folder, cause, "Pass --origin-hf-dir: the model that training began from.")
    rows = conversion.vocab_size or _trained_vocab_size(checkpoint, run, model)
    if base is None:
        return Origin(model, conversion.trust_remote_code, rows)
    return base.with_task_head(Origin(model, conversion.trust_remote_code, rows or base.vocab_size(model)))


def _adapter_base(checkpoint: Checkpoint, run: RunFiles, choice: LoraChoice) -> AdapterBase | None:
    if isinstance(checkpoint, MegatronCheckpoint) or (checkpoint.format != "peft" and not choice.mode):
        return None
    tensors = checkpoint.state.weights
    choice.require_mode(lora.found_in(tensors), checkpoint.save.folder)
    return AdapterBase(tensors, checkpoint.surroundings, run, choice) if lora.has_factors(tensors) else None


def _trained_vocab_size(checkpoint: Checkpoint, run: RunFiles, origin: ModelFolder) -> int | None:
    """The run's number of rows, if that is not the origin's."""
    stated = vocabulary.stated_size(origin)
    trained = checkpoint.trained_vocab_size(run, stated) if stated else None
    if trained in (None, stated):
        return None
    log.info("vocab_size is %d in the run and %d in %s, so the output has %d", trained, stated, origin.name, trained)
    return trained


def _require_no_rival(origin: ModelFolder, selection: Selection) -> None:
    """Other converters have a --model-type too. A value that names no family of ours is theirs, and is ignored."""
    if selection.model_type in model_types() and selection.model_type != origin.config.get("model_type"):
        cause = "--model-type is for a run that has no origin, and this is one"
        raise Refusal(origin.name, cause, "Leave out the origin, or that option.")


def _carried(
    checkpoint: Checkpoint, origin: Origin, choice: extra_weights.Choice, lora_mode: str | None
) -> dict[str, Location]:
    own = extra_weights.of_save(checkpoint, choice)
    is_the_saves = origin.model.is_saved_by_trainer or origin.folder == checkpoint.save.folder
    if is_the_saves or choice.carry is None or lora_mode == "adapter":
        return own
    return extra_weights.of_origin(origin.folder, own, choice, is_frozen=lora_mode == "merge") | own
