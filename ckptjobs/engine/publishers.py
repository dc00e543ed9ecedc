"""Which publisher an output gets."""

from importlib import import_module
from typing import Any

from ckptjobs import storage
from ckptjobs.engine.publisher import Publisher
from ckptjobs.storage.location import Location

_PUBLISHERS = {
    "rename": ("ckptjobs.engine.staging", "FolderPublisher"),
    "upload": ("ckptjobs.engine.bucket_publisher", "BucketPublisher"),
    "commit": ("ckptjobs.engine.hub_publisher", "HubPublisher"),
}
"""By `Store.publishing`. Each is imported when it is first needed, as its client may take a second."""


def publisher_of(output: Location) -> Publisher[Any]:
    module, name = _PUBLISHERS[storage.store_of(output).publishing]
    publisher: Publisher[Any] = getattr(import_module(module), name)(output)
    return publisher
