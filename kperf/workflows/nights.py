"""Finds the nights among the files to read: results, with the `meta.json` and the test results beside them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kperf.records import ReadOptions

_SUFFIXES = (".json", ".xml")


def paired(paths: Iterable[Path], options: ReadOptions, cleared: Collection[str] = ()) -> dict[Path, ReadOptions]:
    """Returns the options for each file that becomes a run. What `options` names, or `cleared` lists, is left alone.

    A night is the folder of a `meta.json` with all that is below it, or else a file's own folder.
    """
    paths = [path for path in paths if path != options.meta and path not in options.test_results]
    candidates = [path for path in paths if path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    if len(paths) < 2 or not candidates:
        return dict.fromkeys(paths, options)
    from kperf.ingest.results import correctness_tests, meta_file  # a single trace needs neither

    metas = {path.resolve().parent: path for path in candidates if path.is_file() and meta_file.recognises(path)}
    nights = defaultdict(list)
    for path in paths:
        folders = path.resolve().parents
        nights[next((folder for folder in folders if folder in metas), path.resolve().parent)].append(path)
    by_path: dict[Path, ReadOptions] = {}
    for folder, members in nights.items():
        meta = metas.get(folder)
        tests = tuple(path for path in members if path.is_file() and correctness_tests.recognises(path))
        results = [path for path in members if path != meta and path not in tests]
        found: dict[str, Any] = {"meta": meta, "test_results": tests}
        unset = {name: value for name, value in found.items() if not getattr(options, name) and name not in cleared}
        with_night = replace(options, **unset)
        # With no results to describe, the files are read by themselves, and so are reported.
        by_path |= dict.fromkeys(results, with_night) if results else dict.fromkeys(members, options)
    return {path: by_path[path] for path in paths if path in by_path}
