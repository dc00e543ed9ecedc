"""For the receipt: what a save holds that a job neither read nor copied."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ckptjobs import storage
from ckptjobs.core.errors import natural
from ckptjobs.engine import receipt
from ckptjobs.storage.location import Location, absolute, relative


def left_behind(home: Location, model_folder: Location, read: Iterable[Location]) -> list[str]:
    """`model_folder` is the save's `home` or is in it. Names that differ only in a rank's number become a pattern."""
    paths = {absolute(path) for path in read}
    folders_of_paths = {path.parent for path in paths}
    used = paths | folders_of_paths | {parent for folder in folders_of_paths for parent in folder.parents}
    folders = dict.fromkeys(absolute(folder) for folder in (home, model_folder))
    alike = defaultdict(list)
    for folder in folders:
        for name in storage.names(folder):
            if folder / name not in used and name != receipt.NAME:
                inside = relative(folder / name, home)
                alike[re.sub("[0-9]+", "*", inside)].append(inside)
    return sorted((one for key, names in alike.items() for one in ([key] if names[3:] else names)), key=natural)
