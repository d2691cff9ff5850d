"""Reads a solution: a solution JSON, or a source file with the files beside it that it uses."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kperf.errors import InputError
from kperf.gpu.bench.problems.json_fields import convert
from kperf.parsing import files

BUILDING_FILE = "KPERF_BUILDING_FILE"  # names a file that exists during a build, which gets a longer time limit
COMPILED_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
SUFFIXES = (".py", ".json", *COMPILED_SUFFIXES)
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+([\w., \t]+)", re.M)
_QUOTED_SOURCE = re.compile(r"""["']/?([\w./-]+\.(?:cuh?|cpp|cc|cxx|c|h|hpp|ptx))["']""")


@dataclass
class CompileOptions:
    """The defaults are those of SOL-ExecBench for a solution that has `compile_options`."""

    cflags: list[str] = field(default_factory=list)
    cuda_cflags: list[str] = field(default_factory=lambda: ["-O3", "--use_fast_math"])
    ld_flags: list[str] = field(default_factory=lambda: ["-lcuda"])


@dataclass
class BuildSpec:
    entry_point: str  # FILE::FUNCTION
    destination_passing_style: bool | None = True  # None leaves it to the function's signature
    binding: str | None = None
    compile_options: CompileOptions | None = None


@dataclass
class _SourceFile:
    path: str
    content: str | None = None  # without it, the file lies beside the JSON


@dataclass
class _SolutionJson:
    name: str
    spec: BuildSpec
    sources: list[_SourceFile]


@dataclass
class Source:
    """What a solution consists of. Paths are relative to the folder of its file."""

    path: Path
    name: str
    spec: BuildSpec
    code: dict[str, str]  # the text of each source file
    on_disk: dict[str, str]  # the files that a copy of the solution needs, its own first

    @property
    def is_json(self) -> bool:
        return self.path.suffix == ".json"

    def sha256(self) -> str:
        """Returns a hash of the contents, which does not change when the solution's file is renamed."""
        return hashlib.sha256("\0".join(self.on_disk.values()).encode()).hexdigest()


def builds_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kperf" / "builds"


def read(path: Path) -> Source:
    if path.suffix not in SUFFIXES:
        raise InputError.at(path, None, f"is not a solution; name a file that ends in {', '.join(SUFFIXES)}")
    text = files.read_text(path)
    if path.suffix == ".json":
        return _read_json(path, text)
    code = _with_used_files(path, text)
    return Source(path, path.stem, BuildSpec(f"{path.name}::run", destination_passing_style=None), code, code)


def write(texts: dict[str, str], folder: Path) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _read_json(path: Path, text: str) -> Source:
    solution = convert(files.read_json(path, text), _SolutionJson, "solution", path)
    code = {}
    on_disk = {path.name: text}
    for source in solution.sources:
        if not _is_inside(source.path):
            raise InputError.at(path, None, f"the source {source.path!r} leaves its folder; use a relative path")
        name = str(PurePosixPath(source.path))
        if source.content is None or (not source.content and (path.parent / name).is_file()):
            code[name] = on_disk[name] = files.read_text(path.parent / name)
        else:
            code[name] = source.content
    entry_file, _, function = solution.spec.entry_point.partition("::")
    if not function or str(PurePosixPath(entry_file)) not in code:
        problem = f"the entry_point {solution.spec.entry_point!r} must be FILE::FUNCTION, with one of {', '.join(code)}"
        raise InputError.at(path, None, problem)
    solution.spec.entry_point = f"{PurePosixPath(entry_file)}::{function}"
    return Source(path, solution.name or path.stem, solution.spec, code, on_disk)


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _with_used_files(path: Path, text: str) -> dict[str, str]:
    """Returns the file's text, and that of each file in its folder that it imports, includes or names."""
    texts = {path.name: text}
    unread = [path.name]
    while unread:
        user = unread.pop()
        for name in _named_files(user, texts[user]):
            if name not in texts and _is_inside(name) and (path.parent / name).is_file():
                texts[name] = files.read_text(path.parent / name)
                unread.append(name)
    return texts


def _named_files(user: str, text: str) -> list[str]:
    folder = PurePosixPath(user).parent
    names = _QUOTED_SOURCE.findall(text)
    if user.endswith(_HEADER_SUFFIXES):  # what a header declares is defined in the source file of its name
        names += [PurePosixPath(user).stem + suffix for suffix in COMPILED_SUFFIXES]
    if user.endswith(".py"):
        for package, imported in _IMPORT.findall(text):
            for words in filter(None, map(str.split, imported.split(","))):
                parts = [part for part in f"{package}.{words[0]}".split(".") if part]
                for depth in range(1, len(parts) + 1):
                    module = "/".join(parts[:depth])
                    names += [f"{module}.py", f"{module}/__init__.py"]
    return [str(base / name) for name in names for base in (folder, PurePosixPath())]
