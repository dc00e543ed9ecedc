"""Where a file or a folder is."""

from pathlib import Path

Location = Path
