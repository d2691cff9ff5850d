"""Builds C++ and CUDA extensions, each in a cache folder that is named after its contents."""

import fcntl
import hashlib
import importlib.util
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch

from kperf.errors import KperfError
from kperf.gpu.bench import failures
from kperf.gpu.bench.problems import cuda_libraries, solutions
from kperf.gpu.bench.problems.solutions import BUILDING_FILE, CompileOptions, Source

_CUDA_INCLUDE = re.compile(r"#\s*include\s*[<\"](?:cu|.*/cuda/)")
_OLD_STANDARD = re.compile(r"--?std=c\+\+1[147]")  # PyTorch adds the one that its headers need, which is no older
_FULL_HEADER = re.compile(r"(#\s*include\s*)[<\"]torch/(?:extension|torch)\.h[>\"]")
_NEEDS_FULL_HEADER = re.compile(r"PYBIND11|pybind11|\bpy::|torch::(?:nn|autograd|jit)|TORCH_LIBRARY")
_ARCHITECTURE_SPECIFIC = ("9.0", "10.0")  # their `a` targets add instructions such as wgmma


def _cache_folder(*contents: Any) -> Path:
    key = repr((contents, torch.__version__, torch.__file__, sys.version))
    folder = solutions.builds_folder() / hashlib.sha256(key.encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Unlike PyTorch's lock file, this lock ends with the process that holds it."""
    with (folder / ".kperf-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def unpacked(code: dict[str, str]) -> Path:
    """Returns a folder with these source files. They are written once, so that ninja sees no change."""
    folder = _cache_folder(code)
    with _locked(folder):
        if not (folder / ".complete").exists():
            solutions.write(code, folder)
            (folder / ".complete").touch()
    for name in code:
        failures.add_user_file(folder / name, name)
    return folder


def _architecture() -> str | None:
    if torch.version.hip or not torch.cuda.is_available():
        return os.environ.get("TORCH_CUDA_ARCH_LIST")
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    return f"{capability}a" if capability in _ARCHITECTURE_SPECIFIC else capability


@contextmanager
def _building(*contents: Any) -> Iterator[Path]:
    """Yields the locked build folder for these contents and the present GPU."""
    if architecture := _architecture():
        os.environ["TORCH_CUDA_ARCH_LIST"] = architecture
    folder = _cache_folder(contents, architecture)
    marker = Path(os.environ.get(BUILDING_FILE) or folder / ".building")
    marker.touch()
    try:
        with _locked(folder):
            (folder / "lock").unlink(missing_ok=True)  # PyTorch would wait forever for that of a killed build
            yield folder
    finally:
        marker.unlink(missing_ok=True)


@cache
def cache_torch_builds() -> Any:
    """Makes `load` and `load_inline` build in kperf's cache, and returns their module."""
    from torch.utils import cpp_extension

    cuda_libraries.complete_toolkit(cpp_extension)
    cpp_extension.load = _cached(cpp_extension.load, cpp_extension)
    cpp_extension.load_inline = _cached(cpp_extension.load_inline, cpp_extension)
    return cpp_extension


def _cached(load: Callable[..., Any], cpp_extension: Any) -> Callable[..., Any]:
    loaded: dict[Path, Any] = {}

    @wraps(load)
    def load_cached(*positional: Any, **keywords: Any) -> Any:
        arguments = inspect.signature(load).bind(*positional, **keywords).arguments
        arguments["verbose"] = False  # or the compiler's errors would be missing from the exception
        arguments.pop("build_directory", None)
        for key in arguments.keys() & {"extra_cflags", "extra_cuda_cflags"}:
            arguments[key] = [flag for flag in arguments[key] or () if not _OLD_STANDARD.fullmatch(flag)]
        arguments["extra_cuda_cflags"] = _with_line_information(arguments.get("extra_cuda_cflags", []))
        name = arguments["name"]
        paths = arguments.get("sources", [])
        texts = [Path(path).read_bytes() for path in ([paths] if isinstance(paths, str) else paths)]
        # Attempts that differ only in their inline CUDA source share a folder, so their bindings are compiled once.
        shared = sorted((key, value) for key, value in arguments.items() if key != "cuda_sources")
        with _building(shared, texts) as folder:
            library = _cache_folder(folder.name, arguments.get("cuda_sources")) / f"{name}.so"
            may_include_own_headers = bool(paths or arguments.get("extra_include_paths"))  # ninja knows if they changed
            if library not in loaded and (may_include_own_headers or not library.exists()):
                compile_in(folder, arguments)
                _copy_inline_source(folder, library.parent)
                shutil.copy(folder / library.name, library.with_suffix(".partial"))
                library.with_suffix(".partial").replace(library)
            elif library not in loaded:  # ncu reads the source where it was compiled
                _copy_inline_source(library.parent, folder)
        if library not in loaded:
            loaded[library] = _import_library(library, arguments.get("is_python_module", True))
        return loaded[library]

    def compile_in(folder: Path, arguments: dict[str, Any]) -> None:
        *quicker, exact = _with_lighter_headers(arguments)
        for variant in quicker:
            with suppress(RuntimeError):
                return compile_once(folder, variant)
        return compile_once(folder, exact)

    def compile_once(folder: Path, arguments: dict[str, Any]) -> None:
        cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(arguments["name"], None)  # or a second use would rename it
        # The library must be loaded only from its own path: loading a path again gives what was first there.
        import_module = cpp_extension._import_module_from_library
        cpp_extension._import_module_from_library = lambda *arguments: None
        try:
            load(**deepcopy(arguments), build_directory=str(folder))  # load_inline changes its lists
        finally:
            cpp_extension._import_module_from_library = import_module

    return load_cached


def _with_line_information(cuda_flags: list[str]) -> list[str]:
    """Lets `--counters` name a source line. The flag does not change the machine code."""
    return cuda_flags if torch.version.hip else [*cuda_flags, "-lineinfo"]


def _copy_inline_source(source_folder: Path, target_folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copy(source_folder / "cuda.cu", target_folder)


def _with_lighter_headers(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the arguments to try in turn. nvcc needs far longer for `torch/extension.h` than for the tensor types."""
    stated = arguments.get("cuda_sources") or []
    sources = [stated] if isinstance(stated, str) else list(stated)
    lighter = [_FULL_HEADER.sub(r"\1<torch/types.h>", source) for source in sources]
    if lighter == sources or any(map(_NEEDS_FULL_HEADER.search, sources)):
        return [arguments]
    return [arguments | {"cuda_sources": lighter}, arguments]


def _import_library(library: Path, is_python_module: bool) -> Any:
    """Imports it under a name of its own, since pybind11 would return an earlier attempt's module of that name."""
    if not is_python_module:
        torch.ops.load_library(str(library))
        return str(library)
    specification = importlib.util.spec_from_file_location(f"kperf_{library.parent.name}.{library.stem}", library)
    assert specification
    assert specification.loader
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def build(source: Source) -> Any:
    """Compiles a C++ or CUDA solution, and returns its module."""
    entry_file, _, function = source.spec.entry_point.partition("::")
    code = dict(source.code)
    all_text = "\n".join(code.values())
    uses_tvm_ffi = source.spec.binding == "tvm-ffi" or "TVM_FFI_DLL_EXPORT" in all_text
    if not uses_tvm_ffi and "PYBIND11_MODULE" not in all_text:
        code[entry_file] += (
            "\n#include <torch/extension.h>\n"
            f'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{function}", &{function}); }}\n'
        )
    folder = unpacked(code)
    paths = [str(folder / name) for name in code if name.endswith(solutions.COMPILED_SUFFIXES)]
    options = source.spec.compile_options or CompileOptions(cuda_cflags=["-O3"], ld_flags=[])
    uses_cuda = any(path.endswith(".cu") for path in paths) or bool(_CUDA_INCLUDE.search(all_text))
    cpp_extension = cache_torch_builds()
    includes, link_flags = cuda_libraries.flags(all_text, options.ld_flags, uses_cuda)
    flags = {
        "extra_cflags": options.cflags,
        "extra_cuda_cflags": options.cuda_cflags,
        "extra_include_paths": [str(folder), *includes],
        "extra_ldflags": link_flags,
    }
    if uses_tvm_ffi:
        flags["extra_cuda_cflags"] = _with_line_information(options.cuda_cflags)
        return _build_with_tvm_ffi(paths, flags, cpp_extension.CUDA_HOME)
    stated_name = re.search(r"PYBIND11_MODULE\(\s*(?!TORCH_EXTENSION_NAME)(\w+)", all_text)
    return cpp_extension.load(stated_name[1] if stated_name else "solution", paths, with_cuda=uses_cuda, **flags)


def _build_with_tvm_ffi(paths: list[str], flags: dict[str, list[str]], cuda_home: str | None) -> Any:
    if not importlib.util.find_spec("tvm_ffi"):
        raise KperfError("its binding is TVM-FFI, which is not installed: pip install apache-tvm-ffi")
    if cuda_home:
        os.environ["CUDA_HOME"] = cuda_home
    with _building(paths, flags) as folder:
        if architecture := _architecture():
            os.environ["TVM_FFI_CUDA_ARCH_LIST"] = architecture
        library = importlib.import_module("tvm_ffi.cpp").build(
            name="solution",
            cpp_files=[path for path in paths if not path.endswith(".cu")],
            cuda_files=[path for path in paths if path.endswith(".cu")],
            build_directory=str(folder),
            **flags,
        )
    return importlib.import_module("tvm_ffi").load_module(library)
