"""Queries what a published page says about its runs, and the host names that it must not say."""

import re
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Row

from kperf.queries import series
from kperf.queries.frames import Record, id_list, query, records

Run = Row[Any]  # a row of the table `run`

_VERSION = re.compile(r"v?\d+(\.\d+)+([+.-]?[a-z\d]+){0,6}|\d{1,6}", re.I)
_NOT_A_VERSION = re.compile(r"_(ms|us|ns|s|mhz|w|id|pct)$|(^|[_.])(ip|addr|address|port|host|hostname|node)$", re.I)
HOST_KEY = re.compile(r"(^|[_.])(host|hostname|node|pod|server|runner|machine)(_?name)?s?$", re.I)
_GPU_PACKAGES = ("torch", "triton")  # of the hundreds that are installed


def runs(connection: Connection, run_ids: Collection[int]) -> list[Record]:
    """Returns each run's source, commit, date, GPUs and versions."""
    table = query(
        connection,
        "SELECT id, name, source_file, source_sha256, commit_sha, measured_at, committed_at, ingested_at "
        f"FROM run WHERE id IN ({id_list(run_ids)}) ORDER BY id",
    )
    return [run | _conditions(connection, run["id"]) for run in records(table)]


def _conditions(connection: Connection, run_id: int) -> Record:
    settings = records(series.environment(connection, run_id))
    gpus = query(connection, "SELECT DISTINCT gpu FROM measurement WHERE run_id = :run AND gpu IS NOT NULL", run=run_id)
    stated_gpus = [setting["value"] for setting in settings if setting["key"] == "gpu"]
    keys = query(
        connection,
        "SELECT DISTINCT k.key, k.value FROM measurement m JOIN measurement_key k ON k.measurement_id = m.id "
        "WHERE m.run_id = :run AND k.key LIKE :pattern ORDER BY k.key, k.value",
        run=run_id,
        pattern="%version",
    )
    named = [
        *(setting for setting in settings if setting["section"] == "environment"),
        *(setting for setting in settings if setting["section"] == "packages" and setting["key"] in _GPU_PACKAGES),
        *records(keys),
    ]
    return {
        "gpus": sorted(gpus["gpu"]) or stated_gpus[:1],
        "versions": versions([(setting["key"], setting["value"]) for setting in named]),
    }


def versions(settings: list[tuple[str, str]]) -> list[str]:
    """Returns text such as `cuda 13.2` for the settings that are version numbers. The others may be anything."""
    found = []
    for key, value in settings:
        is_number = _VERSION.fullmatch(value) and ("." in value or key.endswith("version"))
        if is_number and re.fullmatch(r"[\w-]{1,40}", key) and not _NOT_A_VERSION.search(key):
            found.append(f"{key.removesuffix('_version')} {value}")
    return list(dict.fromkeys(found))


def hosts(connection: Connection, run_ids: Collection[int]) -> set[str]:
    """Returns the names of the machines that the runs' files mention."""
    ids = id_list(run_ids)
    lanes = query(connection, f"SELECT DISTINCT host FROM lane WHERE run_id IN ({ids}) AND host IS NOT NULL")
    settings = query(
        connection,
        f"SELECT key, value FROM run_setting WHERE run_id IN ({ids}) AND section <> 'packages' "
        "UNION SELECT k.key, k.value FROM measurement m JOIN measurement_key k ON k.measurement_id = m.id "
        f"WHERE m.run_id IN ({ids})",
    )
    return {*lanes["host"], *(setting["value"] for setting in records(settings) if HOST_KEY.search(setting["key"]))}


def families(connection: Connection, run_id: int, ops: Collection[str]) -> dict[str, str]:
    """Returns each op's family: the first part of its module's name that the ops do not all share.

    An op whose benchmarks all crashed has the module that it last had in the series.
    """
    with_modules = (
        "SELECT m.label, k.value FROM measurement m JOIN measurement_key k ON k.measurement_id = m.id "
        "WHERE k.key = 'op_module' AND "
    )
    rows = records(query(connection, f"{with_modules} m.run_id = :run ORDER BY m.id", run=run_id))
    of_series = "SELECT id FROM run WHERE series = (SELECT series FROM run WHERE id = :run)"
    for op in set(ops) - {row["label"] for row in rows} if rows else ():
        latest = f"{with_modules} m.label = :op AND m.run_id IN ({of_series}) ORDER BY m.id DESC LIMIT 1"
        rows += records(query(connection, latest, op=op, run=run_id))
    modules = {row["label"]: row["value"].split(".") for row in rows}
    levels = enumerate(zip(*modules.values(), strict=False))
    depth = next((depth for depth, parts in levels if len(set(parts)) > 1), None)
    return {} if depth is None else {op: parts[depth] for op, parts in modules.items()}
