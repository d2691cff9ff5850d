"""The log of experiments, and a page for each."""

import re
from dataclasses import replace

from kperf.dashboard.figures import gains, paired
from kperf.ingest.results import experiments as experiment_records
from kperf.present import changes
from kperf.present import experiments as present
from kperf.present.columns import cell
from kperf.present.document import Code, Heading, Table
from kperf.queries import experiments, publication
from kperf.queries.experiments import Detail
from kperf.queries.frames import Record, records
from kperf.roofline.hardware import Catalog
from kperf.site import comparison, privacy
from kperf.site.pages import Block, Facts, Folded, Notice, Page, Plot, Search, Stamp, linked
from kperf.wording import count

_LOG = "experiments"
# A record may hold anything, so only the keys that are meant for prose are published by default.
_PROSE_KEYS = {
    *("change", "purpose", "question", "method", "motivation", "hypothesis", "scope", "result", "reason"),
    *("decision", "conclusion", "correctness"),
}
_STAMP_KEYS = ("date", "commit", "measured_at", "gpu", "hardware")
_STAMP_TITLES = ("Date", "Commit")
_NOTICE_KINDS = {"faster": "good", "slower": "warn"}
_MAX_LOG_VERDICTS = 4


def pages(details: list[Detail], include_private: bool) -> list[Page]:
    if not details:
        return []
    newest_first = sorted(details, key=lambda detail: (detail.about["date"] or "", detail.about["id"]), reverse=True)
    published = [(detail, []) if include_private else _public(detail) for detail in newest_first]
    own_pages = [_page(detail, withheld) for detail, withheld in published]
    rows = [_log_row(detail) for detail, _ in published]
    table = Table.of(rows, ["experiment", "date", "decision", "change", "verdicts", "keywords"])
    blocks: list[Block] = [
        Search("Was it tried before?"),
        linked(table, "experiment", (page.key for page in own_pages)),
    ]
    summary = f"{count(len(rows), 'experiment')}, with the verdict on each arm."
    stamp = Stamp.of_all(page.stamp for page in own_pages)
    return [Page(_LOG, "Experiments", stamp, blocks, summary=summary, section="Experiments"), *own_pages]


def hosts(detail: Detail) -> set[str]:
    """Returns the names of the machines that the record mentions."""
    passages = experiment_records.passages(detail.document)
    return {text for keys, text in passages if publication.HOST_KEY.search(keys.rpartition(" / ")[2])}


def _is_in_stamp(key: str, text: str) -> bool:
    return key.lower() in _STAMP_KEYS or bool(publication.versions([(key, text)]))


def _is_description(detail: Detail, text: str) -> bool:
    """Returns whether an arm's text is prose. `ab` and `try` describe an arm by its command line or its commit."""
    if "files_sha256" in detail.document or detail.changes:
        return re.fullmatch(r"commit [0-9a-f]+", text) is not None
    is_one_string = any(text == passage for _, passage in experiment_records.passages(detail.document))
    return detail.judged is not None or (is_one_string and not privacy.has_command(text))


def _public(detail: Detail) -> tuple[Detail, list[str]]:
    """Returns the experiment without what may hold commands, logs or code, and the names of what it lost."""
    about = dict(detail.about)
    texts = {key: text for key, text in detail.texts.items() if key.lower() in _PROSE_KEYS or _is_in_stamp(key, text)}
    lost_keys = (
        key for key, text in detail.texts.items() if key not in texts and text not in ("", about["experiment"])
    )
    withheld = list(dict.fromkeys(re.sub(r"line \d+ to write", "lines to write", key) for key in lost_keys))
    for name in ("change", "decision", "conclusion", "correctness"):
        is_composed = about[name] and about[name] not in (*detail.texts.values(), "kept")  # from a list or an object
        if is_composed and detail.judged is None:
            about[name] = None
            withheld.append(name)
    if about["change"] and about["change"].startswith(experiments.TRIED_ON):
        texts = {key: text for key, text in texts.items() if text != about["change"]}
        about["change"] = experiments.TRIED_ON + privacy.COMMAND
    arms = {arm: text for arm, text in detail.arms.items() if _is_description(detail, text)}
    if len(arms) < len(detail.arms):
        withheld.append("the arms' commands or settings")
    remarks = []
    if detail.remarks:
        remarks = [f"The record has {count(len(detail.remarks), 'note')} on what failed or was left out."]
        withheld.append("the text of its notes")
    if about["logs"]:
        withheld.append("the names of its logs")
    public = replace(
        detail,
        about=about,
        arms=arms,
        texts=texts,
        remarks=remarks,
        changes=[change | {"flags": ""} for change in detail.changes],
        hashes=detail.hashes[detail.hashes["kind"] == "source"],
    )
    return public, withheld


def _stamp(detail: Detail) -> Stamp:
    texts = {key.lower(): text for key, text in detail.texts.items()}
    commit = detail.about["commit_sha"] or texts.get("measured_at")
    gpu = texts.get("gpu") or texts.get("hardware")
    return Stamp(
        commits=[cell("commit_sha", commit)] if commit else [],
        dates=[detail.about["date"]] if detail.about["date"] else [],
        gpus=[gpu] if gpu else _mentioned_gpus(detail),
        versions=publication.versions(list(texts.items())),
    )


def _mentioned_gpus(detail: Detail) -> list[str]:
    """Returns the known GPUs that the record's text names, as in `4 x H100`."""
    text = " ".join(passage for _, passage in experiment_records.passages(detail.document))
    words = dict.fromkeys(re.findall(r"\b[A-Z]{1,2}\d{2,3}[A-Z]?\b", text))
    return [f"{word} (mentioned in the record)" for word in words if Catalog().find(word)]


def _facts(detail: Detail) -> list[tuple[str, str]]:
    """Returns what describes the experiment, without what its stamp says."""
    described = replace(detail, texts={key: text for key, text in detail.texts.items() if not _is_in_stamp(key, text)})
    return [(title, text) for title, text in present.about(described) if title not in _STAMP_TITLES]


def _log_row(detail: Detail) -> Record:
    verdicts = present.short_verdicts(detail.results)
    if detail.judged is not None:
        verdicts = [changes.tally(detail.judged)]
    if len(verdicts) > _MAX_LOG_VERDICTS:
        verdicts[_MAX_LOG_VERDICTS:] = [f"and {len(verdicts) - _MAX_LOG_VERDICTS} more"]
    words = [*(text for _, text in _facts(detail)), *detail.results.cells["arm"].unique()]
    return detail.about | {"verdicts": "\n".join(verdicts), "keywords": "\n".join(words)}


def _page(detail: Detail, withheld: list[str]) -> Page:
    blocks: list[Block] = [
        Notice(text, _NOTICE_KINDS.get(verdict, "info")) for verdict, text in present.verdicts(detail.results)
    ]
    if detail.judged is not None:
        blocks.append(Notice(f"Of the rows that were compared: {changes.tally(detail.judged)}."))
    blocks.append(Facts(_facts(detail)))
    blocks += [Notice(text, "warn") for text in (*present.warnings(detail.about), *present.remarks(detail))]
    if detail.judged is not None:
        rows = records(detail.judged)
        blocks += comparison.plot(rows, detail.judged["threshold_pct"].min())
        blocks.append(Table.of(rows, changes.comparison_columns(detail.judged)))
    else:
        blocks += _results(detail)
    if len(detail.hashes):
        blocks.append(Folded("Hashes", Table.of(records(detail.hashes), detail.hashes.columns)))
    if withheld:
        blocks.append(f"Not published, since they may hold commands, logs or code: {', '.join(withheld)}.")
    return Page(f"experiment-{detail.about['id']}", detail.about["experiment"], _stamp(detail), blocks, _LOG)


def _results(detail: Detail) -> list[Block]:
    blocks: list[Block] = []
    if detail.changes:
        heading, *rest = present.gains(detail.changes)
        blocks += [heading, Plot("", gains.figure(detail.changes)), *rest]
    if patch := detail.texts.get("patch"):
        blocks += [Heading("The patch", 3), Code(patch)]
    cells = detail.results.cells
    for (screen, reference), of_screen in cells.groupby(["screen", "reference"], sort=False, dropna=False):
        rows = records(of_screen)
        blocks += [
            Heading(present.screen_title(screen, reference)),
            Plot("", paired.figure(rows, records(experiments.paired_changes(of_screen)))),
            Table.of(rows, present.cell_columns(of_screen)),
        ]
    return [*blocks, present.legend(detail.results)] if len(cells) else blocks
