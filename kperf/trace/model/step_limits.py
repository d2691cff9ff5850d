"""Brings the model of --model-config to a trace: as what to match, and as the limit of each regime's step."""

import json
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from kperf.errors import KperfError
from kperf.models import limit, model_config
from kperf.models.decoder import Load, Model
from kperf.records import MODEL_OPTIONS, Plan, Reading, ReadOptions
from kperf.records.steps import Timeline
from kperf.roofline import identity
from kperf.roofline.hardware import PEAK_CLASSES, Catalog, from_report
from kperf.trace.analysis import Analysis
from kperf.trace.model.fitting import Peaks
from kperf.trace.model.match import Given
from kperf.trace.tables import NONE, Trace


def read(options: ReadOptions) -> Model | None:
    if options.model_config:
        return model_config.read(options.model_config, options.kv_dtype, int(options.tp or 1))
    if unused := next((name for name in MODEL_OPTIONS if getattr(options, name)), None):
        raise KperfError(f"--{unused.replace('_', '-')} goes with --model-config")
    return None


def given(trace: Trace, options: ReadOptions) -> Given | None:
    if not (model := read(options)):
        return None
    batch, context = (int(each) if each else None for each in (options.batch, options.context))
    return Given(model, batch, context, _peaks(trace, options))


def _peaks(trace: Trace, options: ReadOptions) -> Peaks | None:
    """The data sheet's, so that a match does not depend on the database's profiles."""
    catalog = Catalog()
    gpus = list(trace.gpus.values())
    found = [catalog.find(options.hardware or ""), *(catalog.find(gpu.name) for gpu in gpus)]
    found += [*(each for gpu in gpus for each in identity.fitting(gpu)), *map(from_report, gpus)]
    if not (profile := next(filter(None, found), None)):
        return None
    rates = {
        name: each.datasheet or each.value for name in ("bandwidth", *PEAK_CLASSES) if (each := profile.ceiling(name))
    }
    return Peaks(rates.pop("bandwidth"), rates, max(profile.l2_bytes or 0, profile.llc_bytes or 0))


def with_limits(reading: Reading, analysis: Analysis, model: Model) -> Reading:
    if not (matched := analysis.matched):
        return reading
    by_regime = defaultdict(list)
    for step, load in matched.loads.items():
        if step != NONE:
            by_regime[analysis.placed.names[analysis.placed.steps.regime[step]]].append((load, matched.passes[step]))
    lines = [_limited(line, model, by_regime.get(line.regime)) for line in reading.timelines]
    plan = Plan(matched.kernels, full_names=True) if matched.kernels else None
    return replace(reading, timelines=lines, plan=plan)


def _limited(line: Timeline, model: Model, steps: list[tuple[Load, int]] | None) -> Timeline:
    if not steps:
        return line
    works = {load: limit.work(model, load) for load, _ in steps}
    classes = {name for work in works.values() for name in work.flops}
    flops = {name: fmean(n * works[load].flops.get(name, 0) for load, n in steps) for name in sorted(classes)}
    return replace(
        line,
        model_bytes=fmean(n * works[load].bytes for load, n in steps),
        model_flops=json.dumps(flops),
        model_tokens=fmean(n * load.tokens for load, n in steps),
        model_note=", ".join(dict.fromkeys(each for work in works.values() for each in work.left_out)) or None,
    )
