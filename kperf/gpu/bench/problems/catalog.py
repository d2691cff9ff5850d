"""Finds the problems at a path, and the solutions of each."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kperf.errors import InputError, KperfError
from kperf.gpu.bench.problems import definitions, solutions
from kperf.parsing import files

REFERENCE = "reference"  # the name of a problem's own implementation
_WHAT_TO_NAME = (
    "name a Python file with @kperf.benchmark(…), a KernelBench problem, a definition.json, or a folder of problems"
)
_KERNELBENCH_SAMPLE = re.compile(r"level_?(\d+)_problem_(\d+)(?:_|$)")
_MAX_NAMED_FILES = 3


@dataclass
class Problem:
    """Paths are texts, since the benchmark process gets this as JSON."""

    name: str  # the label of its measurements
    path: str
    workloads_path: str | None = None  # of a definition
    solutions: dict[str, str] = field(default_factory=dict)  # the path of each, by its name
    error: str | None = None  # why it cannot be read; in a suite, that stops only this problem

    @property
    def is_definition(self) -> bool:
        return self.path.endswith(".json")

    def add_solution(self, name: str, path: Path) -> str:
        """Adds the solution under a name that no other implementation has, and returns that name."""
        taken = {REFERENCE, f"{REFERENCE}-compile", *map(str.casefold, self.solutions)}
        name = "_".join(name.split())
        numbered = (f"{name}-{number}" for number in range(2, len(taken) + 2))
        name = next(candidate for candidate in (name, *numbered) if candidate.casefold() not in taken)
        self.solutions[name] = str(path)
        return name


@dataclass
class Catalog:
    problems: list[Problem] = field(default_factory=list)  # none for a file of benchmarks
    is_suite: bool = False
    warnings: list[str] = field(default_factory=list)


def find(path: Path, given_solutions: Sequence[Path]) -> Catalog:
    for named in (path, *given_solutions):
        if not named.exists():
            fix = _WHAT_TO_NAME if named is path else "give --solution a file, or a folder of solutions"
            raise InputError.at(named, None, f"is not a file; {fix}")
    if (path / "definition.json").is_file():
        path /= "definition.json"
    if path.is_dir():
        catalog = Catalog(_suite(path), is_suite=True)
    elif path.suffix == ".json":
        catalog = Catalog([_definition(path)])
    elif _is_kernelbench(path):
        catalog = Catalog([Problem(path.stem, str(path))])
    elif given_solutions:
        raise InputError.at(path, None, "is not a problem: --solution needs Model and get_inputs, or a definition.json")
    else:
        return Catalog()
    if given_solutions:
        _assign_given(catalog, given_solutions)
    else:
        _assign_own(catalog)
    return catalog


def _files_in(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth, with 2_a before 10_a. Hidden folders and kperf's own are left out."""

    def in_natural_order(name: str) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]

    for parent, folders, names in os.walk(folder):
        wanted = (name for name in folders if not name.startswith((".", "__pycache__", "kperf-traces")))
        folders[:] = sorted(wanted, key=in_natural_order)
        yield from (Path(parent, name) for name in sorted(names, key=in_natural_order))


def _is_kernelbench(path: Path) -> bool:
    if path.suffix != ".py":
        return False
    with files.reading(path):
        text = path.read_text(encoding="utf-8", errors="replace")
    has_parts = all(re.search(rf"^(?:class |def )?{name}\b", text, re.M) for name in ("Model", "get_inputs"))
    return has_parts and not re.search(r"^@(?:kperf\.)?benchmark\b", text, re.M)


def _suite(folder: Path) -> list[Problem]:
    problems = []
    for path in _files_in(folder):
        if path.name == "definition.json" or (path.suffix == ".json" and _dataset_root(path)):
            try:
                problems.append(_definition(path))
            except KperfError as error:
                name = path.absolute().parent.name if path.name == "definition.json" else path.stem
                problems.append(Problem(name, str(path), error=str(error)))
        elif _is_kernelbench(path) and b"class ModelNew" not in path.read_bytes():
            problems.append(Problem(path.stem, str(path)))
    if not problems:
        raise InputError.at(folder, None, f"has no problems; {_WHAT_TO_NAME}")
    uses = Counter(problem.name for problem in problems)
    for problem in problems:
        if uses[problem.name] > 1:
            problem.name = str(Path(problem.path).relative_to(folder).with_suffix("")).removesuffix("/definition")
    return problems


def _dataset_root(definition: Path) -> Path | None:
    """Returns the folder that holds `definitions`, `workloads` and `solutions` in FlashInfer's layout."""
    folders = definition.parents if "definitions" in definition.parts else definition.absolute().parents
    return next((folder.parent for folder in folders[:2] if folder.name == "definitions"), None)


def _definition(path: Path) -> Problem:
    definition = definitions.read_definition(path)
    candidates = [path.with_suffix(".jsonl"), path.with_name("workload.jsonl"), path.with_name("workloads.jsonl")]
    if root := _dataset_root(path):
        names = (f"{definition.name}.jsonl", f"{path.stem}.jsonl")
        folders = (root / "workloads" / path.parent.name, root / "workloads", *sorted(root.glob("workloads/*/")))
        candidates += [folder / name for folder in folders for name in names]
    workloads_path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if not workloads_path:
        expected = f"{root / 'workloads' / definition.name}.jsonl" if root else path.with_name("workload.jsonl")
        raise InputError.at(path, None, f"has no workloads; write them to {expected}")
    definitions.read_cases(workloads_path, definition)
    return Problem(definition.name, str(path), str(workloads_path))


def _add(problem: Problem, path: Path) -> None:
    name = path.stem
    with suppress(KperfError):  # the benchmark process reports that, as a failure of this solution
        name = solutions.read(path).name
    if str(path) not in problem.solutions.values():
        problem.add_solution(name, path)


def _assign_own(catalog: Catalog) -> None:
    """Gives each definition the solutions that lie with it."""
    roots: dict[Path, list[Problem]] = {}
    for problem in filter(lambda problem: problem.is_definition, catalog.problems):
        path = Path(problem.path)
        if root := _dataset_root(path):
            roots.setdefault(root, []).append(problem)
            continue
        beside = [file for file in sorted(path.parent.glob("solution*")) if file.suffix in solutions.SUFFIXES]
        for file in [file for file in beside if file.suffix == ".json"] or beside:
            _add(problem, file)
    for root, problems in roots.items():
        for file in _files_in(root / "solutions"):
            for problem in _solved_by(file, problems) if file.suffix == ".json" else ():
                _add(problem, file)


def _assign_given(catalog: Catalog, given_solutions: Sequence[Path]) -> None:
    for given in given_solutions:
        if not given.is_dir():
            if given.suffix not in solutions.SUFFIXES:
                raise InputError.at(given, None, f"is not a solution; use one of {', '.join(solutions.SUFFIXES)}")
            if not catalog.is_suite:
                _add(catalog.problems[0], given)
                continue
        candidates = _solution_files(given, catalog.problems) if given.is_dir() else [given]
        solved = {file: _solved_by(file, catalog.problems) for file in candidates}
        if not any(solved.values()):
            example = f"{catalog.problems[0].name}.py"
            raise InputError.at(given, None, f"matches no problem; name a solution after its problem, as in {example}")
        for file, problems in solved.items():
            for problem in problems:
                _add(problem, file)
        unmatched = [str(file) for file, problems in solved.items() if not problems]
        if unmatched and catalog.is_suite:
            examples = ", ".join(unmatched[:_MAX_NAMED_FILES])
            catalog.warnings.append(f"{len(unmatched):,} of the files match no problem by name, such as {examples}.")


def _solution_files(folder: Path, problems: list[Problem]) -> list[Path]:
    """Returns the files that are solutions themselves, and not a problem or a part of another solution."""
    own = {Path(problem.path).resolve() for problem in problems}
    found = [
        file
        for file in _files_in(folder)
        if file.suffix in solutions.SUFFIXES
        and file.name not in ("definition.json", "reference.py")
        and file.resolve() not in own
    ]
    parts = set()
    for file in found:
        with suppress(KperfError):
            source = solutions.read(file)
            used = {file.parent / name for name in source.code} - {file}
            parts |= used
    return [file for file in found if file not in parts]


def _solved_by(file: Path, problems: list[Problem]) -> list[Problem]:
    """Matches by the JSON's `definition`, KernelBench's numbering, or the name of the file or of its folder."""
    if file.suffix == ".json":
        with suppress(KperfError):
            document = files.read_json(file)
            stated = document.get("definition") if isinstance(document, dict) else None
            if named := [problem for problem in problems if problem.name == stated]:
                return named
    if sample := _KERNELBENCH_SAMPLE.match(file.stem):
        return [problem for problem in problems if _has_number(problem, int(sample[1]), int(sample[2]))]
    matched_lengths = [
        max((len(name) for name in _names(problem) if _is_named_after(file, name)), default=0) for problem in problems
    ]
    longest = max(matched_lengths)  # gemm_bias_v2.py solves gemm_bias, not gemm
    return [problem for problem, length in zip(problems, matched_lengths, strict=True) if length == longest > 0]


def _names(problem: Problem) -> set[str]:
    path = Path(problem.path).absolute()
    return {problem.name, path.parent.name if path.name == "definition.json" else path.stem}


def _is_named_after(file: Path, name: str) -> bool:
    return file.parent.name == name or bool(re.match(rf"{re.escape(name)}(?:$|[_.-])", file.stem))


def _has_number(problem: Problem, level: int, number: int) -> bool:
    path = Path(problem.path).absolute()
    its_level = re.fullmatch(r"level_?(\d+)", path.parent.name)
    return path.stem.startswith(f"{number}_") and (not its_level or int(its_level[1]) == level)
