"""The system calls that name a file, and the seccomp filter that stops the program at each of them."""

import ctypes
import errno
import os
import struct
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from kperf.errors import KperfError
from kperf.runner.sandbox import libc

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000


class Use(Enum):
    """What a call does with a path."""

    READ = auto()
    ENTER = auto()  # makes it the working folder
    OPEN = auto()  # one of the next three, or READ, by the flags
    WRITE = auto()  # creates the file if need be
    OVERWRITE = auto()
    CREATE = auto()
    SET_METADATA = auto()
    REMOVE = auto()
    MOVE = auto()  # either end of a rename, or the source of a hard link


class PathArgument(NamedTuple):
    use: Use
    path: int | None  # its position among the arguments; None if the call takes only a descriptor
    descriptor: int | None = None  # the position of the folder that a relative path starts from
    follows_link: bool = True
    flags: int | None = None  # the position of the O_* or AT_* flags
    is_socket: bool = False  # a sockaddr, followed by its length


def _link(use: Use, path: int, descriptor: int | None = None, flags: int | None = None) -> PathArgument:
    """Returns an argument that means a symbolic link itself, and not its target."""
    return PathArgument(use, path, descriptor, follows_link=False, flags=flags)


_Path = PathArgument
# The number on x86-64, the number on AArch64, and the paths.
_CALLS: dict[str, tuple[int, int | None, Sequence[PathArgument]]] = {
    "open": (2, None, [_Path(Use.OPEN, 0, flags=1)]),
    "openat": (257, 56, [_Path(Use.OPEN, 1, 0, flags=2)]),
    "creat": (85, None, [_Path(Use.OVERWRITE, 0)]),
    "truncate": (76, 45, [_Path(Use.WRITE, 0)]),
    "stat": (4, None, [_Path(Use.READ, 0)]),
    "lstat": (6, None, [_link(Use.READ, 0)]),
    "newfstatat": (262, 79, [_Path(Use.READ, 1, 0, flags=3)]),
    "statx": (332, 291, [_Path(Use.READ, 1, 0, flags=2)]),
    "statfs": (137, 43, [_Path(Use.READ, 0)]),
    "access": (21, None, [_Path(Use.READ, 0)]),
    "faccessat": (269, 48, [_Path(Use.READ, 1, 0)]),
    "faccessat2": (439, 439, [_Path(Use.READ, 1, 0, flags=3)]),
    "readlink": (89, None, [_link(Use.READ, 0)]),
    "readlinkat": (267, 78, [_link(Use.READ, 1, 0)]),
    "getxattr": (191, 8, [_Path(Use.READ, 0)]),
    "lgetxattr": (192, 9, [_link(Use.READ, 0)]),
    "listxattr": (194, 11, [_Path(Use.READ, 0)]),
    "llistxattr": (195, 12, [_link(Use.READ, 0)]),
    "inotify_add_watch": (254, 27, [_Path(Use.READ, 1)]),
    "execve": (59, 221, [_Path(Use.READ, 0)]),
    "execveat": (322, 281, [_Path(Use.READ, 1, 0, flags=4)]),
    "chdir": (80, 49, [_Path(Use.ENTER, 0)]),
    "connect": (42, 203, [_Path(Use.READ, 1, is_socket=True)]),
    "bind": (49, 200, [_Path(Use.CREATE, 1, follows_link=False, is_socket=True)]),
    "mkdir": (83, None, [_link(Use.CREATE, 0)]),
    "mkdirat": (258, 34, [_link(Use.CREATE, 1, 0)]),
    "mknod": (133, None, [_link(Use.CREATE, 0)]),
    "mknodat": (259, 33, [_link(Use.CREATE, 1, 0)]),
    "symlink": (88, None, [_link(Use.CREATE, 1)]),
    "symlinkat": (266, 36, [_link(Use.CREATE, 2, 1)]),
    "link": (86, None, [_link(Use.MOVE, 0), _link(Use.CREATE, 1)]),
    "linkat": (265, 37, [_link(Use.MOVE, 1, 0, flags=4), _link(Use.CREATE, 3, 2)]),
    "unlink": (87, None, [_link(Use.REMOVE, 0)]),
    "unlinkat": (263, 35, [_link(Use.REMOVE, 1, 0)]),
    "rmdir": (84, None, [_link(Use.REMOVE, 0)]),
    "rename": (82, None, [_link(Use.MOVE, 0), _link(Use.MOVE, 1)]),
    "renameat": (264, 38, [_link(Use.MOVE, 1, 0), _link(Use.MOVE, 3, 2)]),
    "renameat2": (316, 276, [_link(Use.MOVE, 1, 0), _link(Use.MOVE, 3, 2)]),
    # Landlock does not guard the rest, so the tracer is all that does.
    "chmod": (90, None, [_Path(Use.SET_METADATA, 0)]),
    "fchmod": (91, 52, [_Path(Use.SET_METADATA, None, 0)]),
    "fchmodat": (268, 53, [_Path(Use.SET_METADATA, 1, 0)]),
    "fchmodat2": (452, 452, [_Path(Use.SET_METADATA, 1, 0, flags=3)]),
    "chown": (92, None, [_Path(Use.SET_METADATA, 0)]),
    "lchown": (94, None, [_link(Use.SET_METADATA, 0)]),
    "fchown": (93, 55, [_Path(Use.SET_METADATA, None, 0)]),
    "fchownat": (260, 54, [_Path(Use.SET_METADATA, 1, 0, flags=4)]),
    "utime": (132, None, [_Path(Use.SET_METADATA, 0)]),
    "utimes": (235, None, [_Path(Use.SET_METADATA, 0)]),
    "futimesat": (261, None, [_Path(Use.SET_METADATA, 1, 0)]),
    "utimensat": (280, 88, [_Path(Use.SET_METADATA, 1, 0, flags=3)]),
    "setxattr": (188, 5, [_Path(Use.SET_METADATA, 0)]),
    "lsetxattr": (189, 6, [_link(Use.SET_METADATA, 0)]),
    "fsetxattr": (190, 7, [_Path(Use.SET_METADATA, None, 0)]),
    "removexattr": (197, 14, [_Path(Use.SET_METADATA, 0)]),
    "lremovexattr": (198, 15, [_link(Use.SET_METADATA, 0)]),
    "fremovexattr": (199, 16, [_Path(Use.SET_METADATA, None, 0)]),
}
# These are reported as missing, and programs then use the older calls above. The numbers are the same on both CPUs.
_UNAVAILABLE = {
    "io_uring_setup": 425,
    "openat2": 437,
    "setxattrat": 463,
    "getxattrat": 464,
    "listxattrat": 465,
    "removexattrat": 466,
    "file_setattr": 469,
}
_USED_FOR_FSTAT = ("newfstatat", "statx")


class Architecture(NamedTuple):
    """A CPU's system call convention. Registers are named by their position in the kernel's user_regs_struct."""

    column: int  # in _CALLS
    audit_id: int
    seccomp_call: int
    register_count: int
    number: int
    arguments: tuple[int, ...]
    result: int
    stack_pointer: int

    def calls(self) -> dict[int, tuple[str, Sequence[PathArgument]]]:
        """Returns the name and the paths of each call, by its number."""
        numbered = (((x86, arm)[self.column], name, paths) for name, (x86, arm, paths) in _CALLS.items())
        return {number: (name, paths) for number, name, paths in numbered if number is not None}


_ARCHITECTURES = {
    "x86_64": Architecture(0, 0xC000003E, 317, 27, 15, arguments=(14, 13, 12, 7, 9, 8), result=10, stack_pointer=19),
    "aarch64": Architecture(1, 0xC00000B7, 277, 34, 8, arguments=(0, 1, 2, 3, 4, 5), result=0, stack_pointer=31),
}


def architecture() -> Architecture:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise KperfError(f"kperf does not know the system calls of {machine}")
    return _ARCHITECTURES[machine]


# Classic BPF, over the kernel's struct seccomp_data.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER_OFFSET = 0
_AUDIT_ID_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_ALLOW = 0x7FFF0000
_TRACE = 0x7FF00000
_FAIL_WITH_ENOSYS = 0x00050000 | errno.ENOSYS
_SET_MODE_FILTER = 1
_KEEP_SPECULATION = 4  # before Linux 5.16, a filter would otherwise turn on a CPU mitigation that slows the host


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _case(number: int, *body: bytes) -> list[bytes]:
    return [_instruction(_JUMP_IF_EQUAL, number, skip_if_false=len(body)), *body]


def install_filter() -> None:
    """From here on, each call that names a file waits for the tracer. Other calls run at full speed."""
    cpu = architecture()
    allow = _instruction(_RETURN, _ALLOW)
    trace = _instruction(_RETURN, _TRACE)
    unavailable = _instruction(_RETURN, _FAIL_WITH_ENOSYS)
    program = [
        _instruction(_LOAD, _AUDIT_ID_OFFSET),
        _instruction(_JUMP_IF_EQUAL, cpu.audit_id, skip_if_true=1),
        unavailable,  # a 32-bit program has other numbers, and would get past the tracer
        _instruction(_LOAD, _NUMBER_OFFSET),
    ]
    for number, (name, paths) in cpu.calls().items():
        if name in _USED_FOR_FSTAT and paths[0].flags:
            load_flags = _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * paths[0].flags)
            program += _case(number, load_flags, _instruction(_JUMP_IF_ANY_BIT, AT_EMPTY_PATH, 1), trace, allow)
        else:
            program += _case(number, trace)
    for number in _UNAVAILABLE.values():
        program += _case(number, unavailable)
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc.call("syscall", cpu.seccomp_call, _SET_MODE_FILTER, _KEEP_SPECULATION, header)
