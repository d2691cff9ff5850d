"""Exports a sample step as a Chrome trace, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator
from typing import Any

from kperf.queries.timeline import Picture, Slice

SECTIONS = {"host": "Host", "gpu": "GPU", "replay": "Replayed"}
_PROCESS_IDS = {section: number for number, section in enumerate(SECTIONS, 1)}
_FIRST_THREAD_ID = 100  # above the process ids
Event = dict[str, Any]
_FIGURES = ("id", "label", "shape", "time_us", "floor_us", "sol_pct", "bound", "bytes", "flops", "flags")


def _arguments(picture: Picture, span: Slice) -> dict[str, Any]:
    """Returns the figures of the launch's measurement. They are per call, and a call may have several launches."""
    arguments: dict[str, Any] = {"changed_by_finding": True} if span.is_marked else {}
    if span.row is not None:
        row = picture.rows[span.row]._asdict()
        arguments |= {name: row[name] for name in _FIGURES if row[name] not in (None, "")}
    return arguments


def _track_events(picture: Picture, origin_us: float) -> Iterator[Event]:
    thread_ids: dict[tuple[str, str, int], int] = {}
    for index, track in enumerate(picture.tracks):
        # A host thread's ranges nest, as Perfetto requires. Launches that overlap need separate tracks.
        key = track.section, track.name, 0 if track.name.startswith("thread") else index
        is_new = key not in thread_ids
        ids = {"pid": _PROCESS_IDS[track.section], "tid": thread_ids.setdefault(key, _FIRST_THREAD_ID + index)}
        if is_new:
            yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": track.name}}
        for span in track.slices:
            times = {"ts": round(span.start_us - origin_us, 3), "dur": round(span.time_us, 3)}
            name = ": ".join(filter(None, (span.kind, span.name))) if track.name == "idle" else span.name
            yield {"ph": "X", "name": name, "cat": span.kind, **ids, **times, "args": _arguments(picture, span)}


def _counter_events(picture: Picture, origin_us: float) -> Iterator[Event]:
    for name, series in picture.series.items():
        for edge_ns, value in zip(series.edges, series.values, strict=False):
            time_us = round(edge_ns / 1e3 - origin_us, 3)
            yield {"ph": "C", "name": name, "pid": _PROCESS_IDS["gpu"], "ts": time_us, "args": {series.unit: value}}


def as_json(picture: Picture) -> str:
    process_names = [
        {"ph": "M", "name": "process_name", "pid": _PROCESS_IDS[section], "args": {"name": SECTIONS[section]}}
        for section in dict.fromkeys(track.section for track in picture.tracks)
    ]
    starts_us = [track.slices[0].start_us for track in picture.tracks if track.slices]
    starts_us += [series.edges[0] / 1e3 for series in picture.series.values()]
    origin_us = min(starts_us, default=0)
    events = [*process_names, *_track_events(picture, origin_us), *_counter_events(picture, origin_us)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}) + "\n"
