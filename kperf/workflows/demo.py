"""Loads the bundled demo data."""

from kperf.db.store import Store
from kperf.parsing import files
from kperf.records import FILE_LISTS, FILES, ReadOptions
from kperf.workflows.ingest import Request, ingest
from kperf.workflows.plans import add_plan

FOLDER = files.DATA / "demo"


def load(store: Store) -> None:
    manifest = files.read_toml(FOLDER / "demo.toml")
    for step in manifest["ingest"]:
        single_files = {name: FOLDER / step[name] for name in FILES if name in step}
        file_lists = {name: [FOLDER / file for file in step[name]] for name in FILE_LISTS if name in step}
        options = ReadOptions.of(step.get("options", {}) | single_files | file_lists)
        paths = [path for pattern in step["paths"] for path in sorted(FOLDER.glob(pattern))]
        for outcome in ingest(store, paths, Request(options, commit=step.get("commit"), tags=("demo",))):
            if outcome.error:
                raise outcome.error
    for name, plan in manifest["plans"].items():
        add_plan(store, name, FOLDER / plan.pop("file") if "file" in plan else None, **plan)
