"""For the receipt: what a save holds that a job neither read nor copied."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ckptjobs import storage
from ckptjobs.core.errors import natural
from ckptjobs.engine import receipt
from ckptjobs.storage.location import Location


def left_behind(home: Location, model_folder: Location, read: Iterable[Location]) -> list[str]:
    """`model_folder` is the save's `home` or lies in it. Names that differ only in a rank's number become a pattern."""
    paths = {os.path.abspath(path) for path in read}
    used = paths | {str(parent) for folder in set(map(os.path.dirname, paths)) for parent in Path(folder, "_").parents}
    folders = dict.fromkeys(Path(os.path.abspath(folder)) for folder in (home, model_folder))
    alike = defaultdict(list)
    for folder in folders:
        for name in storage.names(folder):
            if str(folder / name) not in used and name != receipt.NAME:
                inside = os.path.relpath(folder / name, home)
                alike[re.sub("[0-9]+", "*", inside)].append(inside)
    return sorted((one for key, names in alike.items() for one in ([key] if names[3:] else names)), key=natural)
