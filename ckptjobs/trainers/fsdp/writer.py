"""Laying out a model as a DCP folder, under the names that it has in memory."""

from ckptjobs.core.errors import natural
from ckptjobs.core.plan import Plan, alone
from ckptjobs.formats import dcp_writer
from ckptjobs.trainers.huggingface import loading
from ckptjobs.trainers.huggingface.export import Export


def plan(model: Export, prefix: str) -> Plan:
    """With the prefix `model.`, `dcp.load({"model": state_dict}, ...)` loads it."""
    tensors = loading.in_memory(model.state.weights, model.origin, model.dropped)
    outer = tuple(filter(None, prefix.split(".")))
    paths = {".".join((*outer, name)): (*outer, name) for name in sorted(tensors, key=natural)}
    files = dcp_writer.files({key: tensors[path[-1]] for key, path in paths.items()}, paths=paths)
    return Plan(model.source, alone(files), [dcp_writer.FILES], [model.origin.folder], model.details)
