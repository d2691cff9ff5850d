"""Applies --model-config to a trace: it gives the model to match, and the limit of each regime's step."""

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
from kperf.trace.model.match import ModelInput
from kperf.trace.tables import NONE, Trace


def read(options: ReadOptions) -> Model | None:
    if options.model_config:
        return model_config.read(
            options.model_config, options.kv_dtype, int(options.tp or 1), int(options.ep or 1), options.families
        )
    if unused := next((name for name in MODEL_OPTIONS if getattr(options, name)), None):
        raise KperfError(f"--{unused.replace('_', '-')} goes with --model-config")
    return None


def given(trace: Trace, options: ReadOptions) -> ModelInput | None:
    if not (model := read(options)):
        return None
    batch = int(options.batch) if options.batch else None
    context = int(options.context) if options.context else None
    return ModelInput(model, batch, context, _peaks(trace, options))


def _peaks(trace: Trace, options: ReadOptions) -> Peaks | None:
    """Returns the data sheet's peaks, so that a match does not depend on the hardware profiles in the database."""
    catalog = Catalog()
    gpus = list(trace.gpus.values())
    candidates = [catalog.find(options.hardware or ""), *(catalog.find(gpu.name) for gpu in gpus)]
    candidates += [profile for gpu in gpus for profile in identity.fitting(gpu)]
    candidates += map(from_report, gpus)
    if not (profile := next(filter(None, candidates), None)):
        return None
    rates = {
        name: ceiling.datasheet or ceiling.value
        for name in ("bandwidth", *PEAK_CLASSES)
        if (ceiling := profile.ceiling(name))
    }
    return Peaks(rates.pop("bandwidth"), rates, profile.cache_bytes)


def with_limits(reading: Reading, analysis: Analysis, model: Model) -> Reading:
    """Returns the reading with the model's work on each regime's timeline, and the model's kernels as its plan."""
    if not (matched := analysis.matched):
        return reading
    by_regime = defaultdict(list)
    for step, load in matched.loads.items():
        if step != NONE:
            by_regime[analysis.placed.names[analysis.placed.steps.regime[step]]].append((load, matched.passes[step]))
    timelines = [_limited(timeline, model, by_regime.get(timeline.regime)) for timeline in reading.timelines]
    plan = Plan(matched.kernels, full_names=True) if matched.kernels else None
    return replace(reading, timelines=timelines, plan=plan)


def _limited(timeline: Timeline, model: Model, steps: list[tuple[Load, int]] | None) -> Timeline:
    if not steps:
        return timeline
    works = {load: limit.work(model, load) for load, _ in steps}
    classes = {name for work in works.values() for name in work.flops}
    flops = {name: fmean(passes * works[load].flops.get(name, 0) for load, passes in steps) for name in sorted(classes)}
    return replace(
        timeline,
        model_bytes=fmean(passes * works[load].bytes for load, passes in steps),
        model_expected_bytes=fmean(passes * works[load].expected_bytes for load, passes in steps),
        model_flops=json.dumps(flops),
        model_tokens=fmean(passes * load.tokens for load, passes in steps),
        model_note=", ".join(dict.fromkeys(part for work in works.values() for part in work.left_out)) or None,
    )
