"""Finds the headers and libraries that a CUDA solution uses, in the CUDA toolkit or in NVIDIA's wheels."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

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
_WHEEL_FOLDERS = (
    "cudnn",
    "cublas",
    "curand",
    "cufft",
    "cusparse",
    "cusolver",
)  # under `nvidia`, which also has cu13 and the like


def complete_toolkit(cpp_extension: Any) -> None:
    """Repairs two common setups: an nvcc that is a wrapper outside its toolkit, and a toolkit without its libraries."""
    home = cpp_extension.CUDA_HOME
    if home and not Path(home, "include", "cuda_runtime.h").exists() and (nvcc := shutil.which("nvcc")):
        steps = subprocess.run([nvcc, "--dryrun", "-c", "empty.cu"], capture_output=True, text=True, check=False)
        if top := re.search(r"^#\$ _HERE_=(.*)", steps.stderr, re.M):
            cpp_extension.CUDA_HOME = str(Path(top[1]).parent)
    # PyTorch's CUDA headers include cusparse.h and the like. This variable's folders are searched last.
    wheel_includes = [str(folder / "include") for folder in _wheel_folders() if (folder / "include").is_dir()]
    if searched := list(filter(None, [os.environ.get("CPLUS_INCLUDE_PATH"), *wheel_includes])):
        os.environ["CPLUS_INCLUDE_PATH"] = os.pathsep.join(searched)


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
    link_flags = []
    for flag in [*stated_link_flags, *(flag for flag in dict.fromkeys(implied) if flag not in stated_link_flags)]:
        if flag == "-lcuda":
            link_flags += _driver_library(Path(CUDA_HOME))
        elif flag.startswith("-l") and (library := _in_wheels(flag[2:])):
            # PyTorch has loaded this copy already, and a wheel has no unversioned name for -l to find.
            link_flags += [str(library), f"-Wl,-rpath,{library.parent}"]
        else:
            link_flags.append(flag)
    return includes, link_flags


def _driver_library(cuda_home: Path) -> list[str]:
    """A container often has the driver's library only under its versioned name, and outside the linker's folders."""
    if (stub := cuda_home / "lib64" / "stubs" / "libcuda.so").exists():
        return [str(stub)]
    torch.cuda.is_available()  # loads it
    return re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[:1]


def _wheel_folders() -> list[Path]:
    nvidia = Path(torch.__file__).parent.with_name("nvidia")
    return [nvidia / name for name in (f"cu{str(torch.version.cuda).partition('.')[0]}", *_WHEEL_FOLDERS)]


def _in_wheels(library: str) -> Path | None:
    return next((path for folder in _wheel_folders() for path in (folder / "lib").glob(f"lib{library}.so.*")), None)


def _cutlass_includes() -> list[str]:
    roots = [Path(os.environ[name]) for name in ("CUTLASS_DIR", "CUTLASS_PATH") if os.environ.get(name)]
    roots.append(Path("/usr/local/cutlass"))
    if (package := importlib.util.find_spec("cutlass_library")) and package.origin:
        roots.append(Path(package.origin).with_name("source"))
    for root in roots:
        if (root / "include" / "cutlass").is_dir():
            return [str(root / "include"), str(root / "tools" / "util" / "include")]
    raise KperfError("it needs CUTLASS's headers; set CUTLASS_DIR to a checkout, or pip install nvidia-cutlass")
