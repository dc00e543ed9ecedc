"""The trainers that other packages add."""

from importlib.metadata import EntryPoint, entry_points

from ckptjobs.core.errors import Refusal
from ckptjobs.trainers.trainer import Trainer

GROUP = "ckptjobs.trainers"


def installed() -> list[Trainer]:
    """One that does not load stops every command: without it, its saves might be taken for another trainer's."""
    return [_loaded(entry) for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name)]


def _loaded(entry: EntryPoint) -> Trainer:
    where = f"the entry point {entry.name} = {entry.value}, in {GROUP}"
    fix = f"Fix or uninstall {entry.dist.name if entry.dist else 'its package'}."
    try:
        kind = entry.load()
        trainer = kind() if isinstance(kind, type) else kind
    except Exception as error:  # another package's code can raise anything
        raise Refusal(where, f"it does not load ({type(error).__name__}: {error!s:.200})", fix) from None
    if not isinstance(trainer, Trainer) or not isinstance(getattr(trainer, "name", None), str):
        raise Refusal(where, "it is no subclass of `Trainer` with a name", fix)
    return trainer
