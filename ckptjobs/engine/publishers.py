"""Which publisher an output gets."""

from typing import Any

from ckptjobs import storage
from ckptjobs.engine.publisher import Publisher
from ckptjobs.engine.staging import FolderPublisher
from ckptjobs.storage.location import Location

_BY_WAY: dict[str, type[Publisher[Any]]] = {"rename": FolderPublisher}


def publisher_of(output: Location) -> Publisher[Any]:
    return _BY_WAY[storage.store_of(output).publishing](output)
