"""Has the kernel deny this process, and all that it starts, any write outside the scratch folders and the devices."""

import os
import struct
from contextlib import suppress

from kperf.runner.sandbox import libc
from kperf.runner.sandbox.spec import SHARED_MEMORY, Spec

_SYS_CREATE_RULESET = 444
_SYS_ADD_RULE = 445
_SYS_RESTRICT_SELF = 446
_ASK_VERSION = 1
_RULE_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b111111111 << 4  # REMOVE_DIR to MAKE_SYM
_REFER = 1 << 13  # moving between folders, which ABI 1 always denies
_TRUNCATE = 1 << 14  # which only the tracer guards before ABI 3


def abi_version() -> int:
    """Returns 0 where the kernel has no Landlock."""
    try:
        return libc.call("syscall", _SYS_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(spec: Spec) -> None:
    file_rights = _WRITE_FILE | (_TRUNCATE if spec.landlock_abi >= 3 else 0)
    all_rights = file_rights | _REMOVE_AND_MAKE | (_REFER if spec.landlock_abi >= 2 else 0)
    handled = struct.pack("Q", all_rights)
    ruleset = libc.call("syscall", _SYS_CREATE_RULESET, handled, len(handled), 0)
    for folder in (spec.disk.layer, spec.memory.layer, str(spec.disk.shared)):
        _allow(ruleset, folder, all_rights)
    devices = [entry.path for entry in os.scandir("/dev") if not entry.is_symlink() and entry.path != SHARED_MEMORY]
    for path in ("/proc", "/dev/stdout", *devices):  # CUDA writes to /proc
        with suppress(OSError):  # a pipe takes no rule, and needs none
            _allow(ruleset, path, file_rights)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.call("syscall", _SYS_RESTRICT_SELF, ruleset, 0)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        libc.call("syscall", _SYS_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
