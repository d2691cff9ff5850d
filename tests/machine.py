"""Runs a command as it would run on another kind of machine.

python tests/machine.py root|user host|container|old-container COMMAND...

A container denies namespaces and mounts with seccomp, as Docker's default profile does. An old one has no Landlock either.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

from kperf.runner.sandbox import libc, mounts, syscalls

NOBODY = 65534
UNSHARE_AND_MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}
LANDLOCK = (444, 445, 446)


def deny(errors):
    program = [syscalls._instruction(syscalls._LOAD, syscalls._NUMBER_OFFSET)]
    for number, error in errors.items():
        program += syscalls._case(number, syscalls._instruction(syscalls._RETURN, 0x50000 | error))
    program.append(syscalls._instruction(syscalls._RETURN, syscalls._ALLOW))
    code = ctypes.create_string_buffer(b"".join(program))
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.call(
        "syscall", syscalls.architecture().seccomp_call, 1, 0, struct.pack("HP", len(program), ctypes.addressof(code))
    )


def become_nobody():
    """Python may be installed under a folder that only root can enter, so that folder gets an open stand-in."""
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[1])]
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1}
    if closed:
        libc.call("unshare", mounts._CLONE_NEWNS)
        mounts._mount("", "/", mounts._MS_REC | mounts._MS_PRIVATE)
        hidden = {path: os.open(path, os.O_PATH) for path in needed if closed & set(path.parents)}
        for folder in closed:
            mounts._mount("tmpfs", str(folder), 0, "tmpfs", "mode=755")
        for path, descriptor in hidden.items():
            path.mkdir(parents=True, exist_ok=True)
            mounts._mount(f"/proc/self/fd/{descriptor}", str(path), mounts._MS_BIND)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


if __name__ == "__main__":
    who, where, *command = sys.argv[1:]
    if who == "user" and os.geteuid() == 0:
        become_nobody()
    if where != "host":
        missing = dict.fromkeys(LANDLOCK if where == "old-container" else (), errno.ENOSYS)
        deny(dict.fromkeys(UNSHARE_AND_MOUNT[os.uname().machine], errno.EPERM) | missing)
    os.execvp(command[0], command)
