"""Moments and spans of time, as they are typed and shown."""

import re
import time
from datetime import datetime

_UNITS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
_WORDS = {"w": "weeks?", "d": "days?", "h": "hours?|hrs?", "m": "minutes?|mins?", "s": "seconds?|secs?"}
_NUMBER = r"[0-9]{1,6}(?:\.[0-9]{1,6})?"
_SPAN = re.compile("".join(rf"(?:({_NUMBER})\s*(?:{words}|{unit})\s*)?" for unit, words in _WORDS.items()), re.I)


def now() -> float:
    return round(time.time(), 3)


def parse_span(text: str) -> float:
    """In seconds. A bare number is refused, since Slurm would take it for minutes and others for seconds."""
    match = _SPAN.fullmatch(text.strip())
    seconds = (
        sum(float(count or 0) * unit for count, unit in zip(match.groups(), _UNITS.values(), strict=True))
        if match
        else 0
    )
    if not seconds:
        raise ValueError("a span of time is above zero and has a unit, like 90m, 36h, 1d12h or 2w")
    return seconds


def span(seconds: float) -> str:
    """The two largest units: `2d 3h`, `4m 10s`."""
    left = max(0, round(seconds))
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(filter(None, parts[:2])) or "0s"


def iso(moment: float) -> str:
    """In the local zone, with its offset."""
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="seconds")
