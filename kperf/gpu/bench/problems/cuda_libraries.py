"""Finds the headers and libraries that a CUDA solution uses, in the CUDA toolkit or in NVIDIA's wheels."""

import importlib.util
import os
import re
from pathlib import Path

import torch

from kperf.errors import KperfError

_LIBRARY_OF_HEADER = {
    "cuda.h": "cuda",
    "cublas_v2.h": "cublas",
    "cublasLt.h": "cublasLt",
    "cudnn.h": "cudnn",
    "curand.h": "curand",
    "cufft.h": "cufft",
    "cusparse.h": "cusparse",
}
_WHEEL_FOLDERS = ("cudnn", "cublas", "curand", "cufft", "cusparse")  # under `nvidia`, which also has cu13 and the like


def flags(text: str, stated_link_flags: list[str], uses_cuda: bool) -> tuple[list[str], list[str]]:
    """Returns the include folders and the linker flags for this source text."""
    if not uses_cuda:
        return [], [flag for flag in stated_link_flags if flag != "-lcuda"]
    from torch.utils.cpp_extension import CUDA_HOME

    if not CUDA_HOME:
        raise KperfError("it needs nvcc and a CUDA build of PyTorch; install them, or set CUDA_HOME")
    headers = re.findall(r"#\s*include\s*[<\"]([^>\"]+)", text)
    includes = _cutlass_includes() if any(header.startswith(("cutlass/", "cute/")) for header in headers) else []
    implied = [f"-l{_LIBRARY_OF_HEADER[header]}" for header in headers if header in _LIBRARY_OF_HEADER]
    stubs = Path(CUDA_HOME, "lib64", "stubs")
    link_flags = []
    for flag in [*stated_link_flags, *(flag for flag in dict.fromkeys(implied) if flag not in stated_link_flags)]:
        if flag == "-lcuda":  # a container often has the driver's library only as libcuda.so.1
            link_flags.append(str(stubs / "libcuda.so") if (stubs / "libcuda.so").exists() else "-l:libcuda.so.1")
        elif flag.startswith("-l") and (library := _in_wheels(flag[2:])):
            # PyTorch has loaded this copy already, and a wheel has no unversioned name for -l to find.
            link_flags += [str(library), f"-Wl,-rpath,{library.parent}"]
            if not list(Path(CUDA_HOME, "include").glob(f"{flag[2:]}*.h")):
                includes.append(str(library.parent.with_name("include")))
        else:
            link_flags.append(flag)
    return includes, link_flags


def _in_wheels(library: str) -> Path | None:
    nvidia = Path(torch.__file__).parent.with_name("nvidia")
    folders = (f"cu{str(torch.version.cuda).partition('.')[0]}", *_WHEEL_FOLDERS)
    return next((path for folder in folders for path in (nvidia / folder / "lib").glob(f"lib{library}.so.*")), None)


def _cutlass_includes() -> list[str]:
    roots = [Path(os.environ[name]) for name in ("CUTLASS_DIR", "CUTLASS_PATH") if os.environ.get(name)]
    roots.append(Path("/usr/local/cutlass"))
    if (package := importlib.util.find_spec("cutlass_library")) and package.origin:
        roots.append(Path(package.origin).with_name("source"))
    for root in roots:
        if (root / "include" / "cutlass").is_dir():
            return [str(root / "include"), str(root / "tools" / "util" / "include")]
    raise KperfError("it needs CUTLASS's headers; set CUTLASS_DIR to a checkout, or pip install nvidia-cutlass")
