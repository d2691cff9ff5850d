"""Ingests files: each is stored whole or not at all, and a bad one does not stop the others."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, select

from kperf import vcs
from kperf.db import profiles, runs, schema
from kperf.db.job_tables import of_runs
from kperf.db.runs import Source, Stored
from kperf.db.store import Store
from kperf.errors import InputError, KperfError, suggest
from kperf.ingest.results import nccl_tests
from kperf.models import model_config
from kperf.parsing import files
from kperf.records import FILE_LISTS, Reading, ReadOptions
from kperf.redaction import redact
from kperf.workflows import inputs, job_updates, nights, settings, storing
from kperf.workflows import reading as readers
from kperf.workflows.summary import JobSummary, Summary, summarize, summarize_job

CLEARABLE = (*ReadOptions.__dataclass_fields__, "commit", "tags")
LINK_FIELDS = ("file", "commit", "line_start", "line_end")
_LEFT_OVER = (
    "is identical to run {}, of the commit {}, so it is probably left over from that night. "
    "Run the benchmarks again, or correct that run's commit with --commit and --replace-commit"
)


@dataclass(frozen=True)
class Request:
    options: ReadOptions = field(default_factory=ReadOptions)
    run: str | None = None
    commit: str | None = None
    tags: tuple[str, ...] = ()
    source_url: str | None = None
    jobs: int | None = 1  # files to read at once; None leaves it to their sizes
    as_job: str | None = None
    replace_commit: bool = False  # a run that has another commit moves to this one
    clear: tuple[str, ...] = ()  # of CLEARABLE: what a stored run does not keep

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Request":
        """Returns the request for keyword options as a user's program gives them."""
        own = {name: value for name, value in options.items() if name in cls.__dataclass_fields__.keys() - {"options"}}
        for name in own.keys() & {"tags", "clear"}:
            own[name] = (own[name],) if isinstance(own[name], str) else tuple(own[name])
        return cls(ReadOptions.of({name: value for name, value in options.items() if name not in own}), **own)


@dataclass
class Outcome:
    path: Path
    summary: Summary | None = None
    error: KperfError | None = None
    skipped: bool = False  # found in a folder, and not for kperf
    job: JobSummary | None = None  # comes after the outcomes of all files


def ingest(
    store: Store,
    paths: Iterable[Path],
    request: Request,
    progress: Callable[[str], None] = lambda message: None,
) -> Iterator[Outcome]:
    """Yields an outcome for each file, and then one for each job that the files form."""
    inputs_found = inputs.expand(paths, store.is_at)
    with ThreadPoolExecutor(2) as pool:  # hashing releases the GIL, so it runs while the database opens
        hashing = {path: pool.submit(_hash, store, path) for path in inputs_found}
        options_of = nights.paired(inputs_found, prepare(store, request), request.clear)
    hashes = {path: future.result() for path, future in hashing.items() if not future.exception()}
    template = _source_template(store, request, hashes)
    accepted = {}
    refused = []
    with store.reading() as connection:
        for path, options in options_of.items():
            try:
                source = replace(template, path=store.stored_path(path), sha256=hashing[path].result())
                accepted[path] = settings.settle(store, connection, path, source, options, request.clear)
            except KperfError as error:
                refused.append(Outcome(path, error=error))
        unread = {
            path: settled.options
            for path, settled in accepted.items()
            if not runs.is_stored(connection, settled.source)
        }
    yield from refused
    readings = readers.read_all(unread, request.jobs)
    has_input = bool(refused)
    stored = []
    for number, (path, settled) in enumerate(accepted.items(), 1):
        reading = None
        if path in unread:
            progress(inputs.progress_line(path, number, len(accepted)))
            reading = next(readings)
        if isinstance(reading, KperfError):
            outcome = Outcome(path, error=reading, skipped=inputs.is_skipped(reading, inputs_found[path]))
        else:
            outcome = _store(store, path, settled, reading)
        has_input |= not outcome.skipped
        if outcome.summary:
            stored.append(outcome)
        yield outcome
    yield from _form_jobs(store, stored, request.as_job and redact(request.as_job))
    if not has_input:
        raise KperfError(inputs.NOTHING_READ)


def one(store: Store, path: Path, request: Request) -> Summary:
    """Ingests a file that kperf wrote itself, and raises if that fails."""
    outcome, *_ = ingest(store, [path], request)
    if not outcome.summary:
        raise outcome.error or KperfError(inputs.NOTHING_READ)
    return outcome.summary


def _form_jobs(store: Store, stored: list[Outcome], as_job: str | None) -> Iterator[Outcome]:
    summaries = [outcome.summary for outcome in stored if outcome.summary]
    run_ids = {summary.run_id for summary in summaries}
    has_ceilings = any(summary.format == nccl_tests.FORMAT for summary in summaries)
    with store.reading() as connection:
        if not (
            as_job or has_ceilings or job_updates.any_communicates(connection, run_ids) or of_runs(connection, run_ids)
        ):
            return
    with store.writing() as connection:
        formed = job_updates.gather(connection, run_ids, as_job)
        if has_ceilings:
            job_updates.update(connection, of_runs(connection) - set(formed))
        jobs = [summarize_job(connection, job_id) for job_id in formed]
    yield from (Outcome(stored[-1].path, job=job) for job in jobs)


def prepare(store: Store, request: Request) -> ReadOptions:
    """Checks the options and the database before any file is read, and returns the options in canonical form."""
    _check(request)
    store.prepare()
    options = request.options
    if options.model_config and options.model_config.is_dir():
        options = replace(options, model_config=model_config.files_of(options.model_config)[0])
    for name in FILE_LISTS:
        paths: Any = tuple(path for given in getattr(options, name) for path in _files_named(store, name, given))
        options = replace(options, **{name: paths})
    if not options.hardware:
        return options
    with store.reading() as connection:
        return replace(options, hardware=profiles.catalog(connection).require(options.hardware).name)


def _files_named(store: Store, option: str, given: Path) -> list[Path]:
    """Returns the files that a value of an option such as --shapes-from stands for."""
    flag = f"--{option.replace('_', '-')}"
    if given.exists():
        return list(inputs.expand([given], store.is_at))
    with store.reading() as connection:
        known = {run.name: run for run in connection.execute(select(schema.run).where(schema.run.c.is_current))}
    if not (run := known.get(str(given))):
        raise KperfError(f"{flag} {given} names neither a file nor a run{suggest(str(given), known)}")
    path = store.located(run.source_path)
    if not path.is_file() or files.sha256(path) != run.source_sha256:
        raise KperfError(f"{flag} {given}: its file {path} is missing or has changed; name a copy of it")
    return [path]


def _check(request: Request) -> None:
    inputs.check_options(request.options)
    for name in (request.run, request.as_job, request.commit, request.options.series, *request.tags):
        if name is not None and not (name.strip() and name.isprintable() and len(name) <= 250):
            raise KperfError(f"{name!r:.60} cannot be a name, commit or tag; give 1 to 250 printable characters")
    if request.replace_commit and not request.commit:
        raise KperfError("--replace-commit goes with --commit; to drop a run's commit, use --clear commit")
    for name in set(request.clear) - set(CLEARABLE):
        raise KperfError(f"there is no option {name!r} to clear; there are {', '.join(CLEARABLE).replace('_', '-')}")
    if url := request.source_url:
        if not re.match(r"https?://[^/@\s]+(/|$)", url):
            raise KperfError("--source-url must begin with https:// or http://, and hold no credentials")
        for name in set(re.findall(r"\{(\w*)\}", url)) - set(LINK_FIELDS):
            raise KperfError(f"--source-url has the field {{{name}}}{suggest(name, LINK_FIELDS)}; use {LINK_FIELDS}")


def _hash(store: Store, path: Path) -> str:
    inputs.check_file(path, store.is_at(path))
    return files.sha256(path)


def _source_template(store: Store, request: Request, hashes: dict[Path, str]) -> Source:
    """Returns the fields that all sources of one command share."""
    commit = vcs.resolve(request.commit) if request.commit else vcs.Commit("")
    replaces = {"commit", "tags"}.intersection(request.clear) | ({"commit"} if request.replace_commit else set())
    name = request.run and redact(request.run)
    tags = tuple(map(redact, request.tags))
    source = Source("", "", name, tags=tags, source_url=request.source_url, replaces=frozenset(replaces))
    source = replace(source, commit_sha=commit.name or None, committed_at=commit.time, commit_depth=commit.depth)
    return replace(source, beside=frozenset([*map(store.stored_path, hashes), *hashes.values()]))


def _store(store: Store, path: Path, settled: settings.Settled, reading: Reading | None) -> Outcome:
    source = settled.source
    if reading and not source.source_url and any(row.origin.line_start for row in reading.measurements[:1]):
        source.source_url = vcs.link_template(path)
    with store.writing() as connection:
        if reading and reading.commit and not (source.commit_sha or "commit" in source.replaces):
            source = _at_commit(source, reading.commit)
            if twin := runs.of_another_night(connection, source):
                return Outcome(path, error=InputError.at(path, None, _LEFT_OVER.format(twin.name, twin.commit_sha)))
        stored = storing.store(connection, source, reading, settled.options)
        if stored is None:
            return Outcome(path, error=InputError.at(path, None, "its run changed meanwhile; ingest it again"))
        _follow_move(store, connection, stored, source)
        summary = summarize(connection, stored)
    summary.changes = settled.changes
    if source.commit_sha not in (None, summary.commit_sha):
        summary.derived_warnings.append(
            f"Its run stays at commit {summary.commit_sha}; --replace-commit would move it."
        )
    elif source.commit_sha and not source.committed_at and re.match(r"HEAD\b", source.commit_sha):
        summary.derived_warnings.append(f"git cannot resolve {source.commit_sha} here, so it is stored only as a name.")
    return Outcome(path, summary)


def _at_commit(source: Source, name: str) -> Source:
    """Only a hash is looked up in git: what a branch named on that night is not what it names here and now."""
    commit = vcs.resolve(name) if re.fullmatch(r"[0-9a-f]{7,64}(-dirty)?", name) else vcs.Commit(redact(name))
    return replace(source, commit_sha=commit.name, committed_at=commit.time, commit_depth=commit.depth)


def _follow_move(store: Store, connection: Connection, stored: Stored, source: Source) -> None:
    known = connection.scalars(select(schema.run.c.source_path).where(schema.run.c.id == stored.id)).one()
    if known != source.path and not store.located(known).exists():
        runs.relocate(connection, stored.id, source.path)
