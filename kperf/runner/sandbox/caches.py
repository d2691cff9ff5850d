"""The compiler and download caches, whose new entries pass from one trial to the next inside the sandbox."""

import getpass
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress

from kperf.runner.sandbox.spec import is_under

# People also keep checkpoints in these folders, so only the library's own subfolders count. A trial that found the
# last trial's checkpoint would resume from it.
_HOMES = {
    "HF_HOME": ("{cache}/huggingface", ("hub", "datasets", "modules", "xet", "assets")),
    "TORCH_HOME": ("{cache}/torch", ("hub", "kernels", "sentence_transformers")),
    "TRITON_HOME": ("{home}", (".triton",)),
}
_DEFAULTS = (
    "{home}/.nv",
    "{home}/.cupy",
    "{home}/.cache/miopen",
    "{cache}/torch/kernels",
    "{cache}/torch_extensions",
    "{cache}/flashinfer",
    "{cache}/vllm",
    "{cache}/clip",
    "{cache}/whisper",
    "{cache}/pip",
    "{cache}/uv",
    "{cache}/matplotlib",
    "{temp}/data-gym-cache",  # tiktoken's
)
_VARIABLE = re.compile(
    r"(TORCHINDUCTOR|TRITON|CUDA|CUPY|NUMBA|PYTORCH_KERNEL|JAX_COMPILATION|MIOPEN_CUSTOM|VLLM|TIKTOKEN|PIP|UV"
    r"|TRANSFORMERS|HUGGINGFACE_HUB|HF_[A-Z]+)_CACHE(_DIR|_PATH|_ROOT)?|TORCH_EXTENSIONS_DIR"
)


def folders() -> list[str]:
    """Returns the caches' real paths, whether or not they exist yet."""
    home = os.path.expanduser("~")
    places = {
        "home": home,
        "cache": os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache",
        "temp": tempfile.gettempdir(),
    }
    folders = [template.format(**places) for template in _DEFAULTS]
    for variable, (default, subfolders) in _HOMES.items():
        parent = os.environ.get(variable) or default.format(**places)
        folders += [f"{parent}/{name}" for name in subfolders]
    folders += [value for name, value in os.environ.items() if value and _VARIABLE.fullmatch(name)]
    folders.append(f"{places['temp']}/torchinductor_{_user_name()}")
    resolved = {os.path.realpath(os.path.expanduser(folder)) for folder in folders}
    return sorted(folder for folder in resolved if not is_under(os.getcwd(), folder))


def _user_name() -> str:
    """Returns the name as Inductor spells it. A container's user often has none."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def carry_over(caches: Iterable[str], top: str, old: str, new: str, make_folder: Callable[[str], None]) -> None:
    """Moves the caches from `old` to `new`, which both hold the changes to the folder `top`.

    `make_folder` takes a real folder's path, and creates its counterpart under `new`.
    """
    for cache in caches:
        if is_under(top, cache):
            names = os.listdir(old) if os.path.isdir(old) else []
        elif is_under(cache, top):
            names = [os.path.relpath(cache, top)]
        else:
            continue
        for name in names:
            source = os.path.join(old, name)
            # If the program put a link on the way, `source` could be a real folder.
            is_in_layer = os.path.realpath(os.path.dirname(source)) == os.path.dirname(source)
            if is_in_layer and os.path.lexists(source):
                with suppress(OSError):  # a cold cache only costs time
                    make_folder(os.path.dirname(os.path.join(top, name)))
                    os.rename(source, os.path.join(new, name))
