"""Tells times from rates and sizes by a column's name. A unit is never guessed from the values."""

import re
from functools import lru_cache

from kperf.errors import KperfError
from kperf.ingest.csv_table import ns_per

_NO_TIME = re.compile(
    r"(/ ?|(?<![a-z])per[ _])(s|sec|second|[mun]s)(?![a-z])"
    r"|(?<![a-z])(([kmgt]i?b|bytes|tok|tokens|items|ops|[mgt]?flop)_s|[kmgt]i?bp?s|[mgtp]flops?)(?![a-z])"
    r"|((?<![a-z])([kmgt]i?b|bytes|flops?|tops|qps|speedup|ratio|throughput|bandwidth|pct|cycles)|%)\W*$",
    re.I,
)
_CAMEL_CASE_UNIT = re.compile(r"(?<=[a-z])(?=[MUN]s$)")
_PER_CALL = re.compile(r"(/ ?|[ _]per[ _])(it|iter|iteration|call|op|step)\W*$", re.I)


@lru_cache(maxsize=1024)
def is_no_time(name: str) -> bool:
    """Returns whether the name is that of a rate or a size, such as `GB/s`, `bytes_per_second` or `Memory (MB)`."""
    return bool(_NO_TIME.search(name))


@lru_cache(maxsize=1024)
def named_in(name: str) -> str | None:
    """Returns the time unit in a name such as `time_ms`, `Latency (us)`, `timeMs`, `ms/iter` or `ms_median`."""
    words: list[str] = re.findall(r"[^\W_]+", _CAMEL_CASE_UNIT.sub("_", _PER_CALL.sub("", name)))
    if not words or is_no_time(name):
        return None
    return words[-1] if ns_per(words[-1]) else next((word for word in words if len(word) > 1 and ns_per(word)), None)


def check(unit: str) -> None:
    if not ns_per(unit):
        raise KperfError(f"--unit is s, ms, us or ns, not {unit!r}; kperf reads times, and computes rates from them")
