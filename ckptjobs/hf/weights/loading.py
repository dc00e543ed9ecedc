"""A model's tensors as transformers holds them after loading, refused unless its config calls for just these."""

from collections.abc import Collection

from ckptjobs.core.errors import Refusal, log, natural, some
from ckptjobs.hf.config import has_mtp, is_mtp
from ckptjobs.hf.file_names import CONFIG
from ckptjobs.hf.modeling.plain import EMBEDDING, HEAD
from ckptjobs.hf.origin import Origin, is_derived
from ckptjobs.models.model import shapes_on_disk
from ckptjobs.models.training.state import Tensors

_FIX = f"Check that its {CONFIG} and its weights belong together."


def _fits_its_family(tensors: Tensors, origin: Origin) -> bool:
    """A quick yes that needs no transformers. A no proves nothing."""
    config = origin.config | ({"vocab_size": origin.vocab_size} if origin.vocab_size else {})
    held = {name: tensor.shape for name, tensor in tensors.items() if name not in origin.packed}
    return held == shapes_on_disk(config, on_disk=tensors)


def _is_past_the_layers(name: str, origin: Origin) -> bool:
    return "mtp" not in name and is_mtp(name, origin.config) and not origin.require_architecture().may_ignore(name)


def in_memory(tensors: Tensors, origin: Origin, dropped: Collection[str] = (), *, quiet: bool = False) -> Tensors:
    """From names on disk. Experts are stacked, and tied weights are there under both names."""
    if origin.is_plain and _fits_its_family(tensors, origin):
        return {HEAD: tensors[EMBEDDING], **tensors}
    model = origin.require_architecture()
    loaded, wanted = model.to_memory(tensors), model.in_memory
    for copy, kept in model.tied.items():
        shared = loaded.get(kept, loaded.get(copy))
        if shared is not None:
            loaded = {copy: shared, kept: shared} | loaded
    if wrong := [name for name, tensor in loaded.items() if wanted.get(name, tensor.shape) != tensor.shape]:
        both = some(f"{name} ({list(loaded[name].shape)}, not {list(wanted[name])})" for name in wrong)
        raise Refusal(origin.name, f"these tensors do not have the model's shapes: {both}", _FIX)
    let_go = {*dropped, *map(model.memory_name, dropped)}
    if missing := [name for name in wanted if name not in loaded and name not in let_go and not model.may_lack(name)]:
        raise Refusal(origin.name, f"it lacks these tensors of the model: {some(missing)}", _FIX)
    loaded = {name: tensor for name, tensor in loaded.items() if name in wanted or not is_derived(name, tensor)}
    spare = sorted(loaded.keys() - wanted.keys(), key=natural)
    if not has_mtp(origin.config) and (beyond := [name for name in spare if _is_past_the_layers(name, origin)]):
        raise Refusal(origin.name, f"it has more layers than its config says, with {some(beyond)}", _FIX)
    if spare and not quiet:
        log.info("transformers builds no place for these, so they keep their names on disk: %s", some(spare))
    return loaded


def parameters(tensors: Tensors, origin: Origin) -> tuple[set[str], dict[str, str]]:
    """What `named_parameters()` gives for these tensors on disk, and each tied copy -> the name that it gives."""
    if origin.is_plain and _fits_its_family(tensors, origin):
        return set(tensors), {} if HEAD in tensors else {HEAD: EMBEDDING}
    model = origin.require_architecture()
    return model.parameters - model.tied.keys(), model.tied


def require_whole(tensors: Tensors, origin: Origin, dropped: Collection[str], where: str) -> None:
    """transformers fills each weight that it does not find with random values."""
    lost = [name for name in dropped if not is_mtp(name, origin.config)]
    if lost and (model := origin.architecture):
        held = {*tensors, *(copy for copy, kept in origin.tied_by_transformers().items() if kept in tensors)}
        lost = [name for name in lost if name in model.on_disk and name not in held and not model.may_lack(name)]
    else:
        lost = [name for name in lost if name in origin.headers or name in origin.plain_headers]
    if lost:
        names = sorted(set(lost), key=natural)
        cause = f"--drop leaves out {some(names)}, which the output's {CONFIG} calls for"
        fix = (
            "Name an origin whose config has no such layers, or fill them with --fill-from-origin. To let transformers "
            "initialise them at random, pass --allow-missing-weights."
        )
        raise Refusal(where, cause, fix)


def require_own_config(tensors: Tensors, origin: Origin, dropped: Collection[str]) -> None:
    """For a model that is its own origin, where no other's headers vouch for it."""
    if _fits_its_family(tensors, origin):
        return
    if not origin.packed.isdisjoint(tensors):
        log.warning("%s: its tensors are not checked against its %s, as they are quantised", origin.name, CONFIG)
    elif origin.architecture is None and origin.undecided:
        log.warning("%s: its tensors are not checked against its %s: %s", origin.name, CONFIG, origin.undecided.cause)
    else:
        in_memory(tensors, origin, dropped)
