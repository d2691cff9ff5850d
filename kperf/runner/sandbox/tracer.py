"""Points the program's system calls at the mirror, with ptrace. It works for any language, and any child process.

Landlock is what keeps the real files safe. The tracer makes the writes that Landlock would deny succeed on copies.
"""

import ctypes
import errno
import os
import signal
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from kperf.runner.sandbox import libc, syscalls
from kperf.runner.sandbox.mirror import Mirror
from kperf.runner.sandbox.spec import Spec
from kperf.runner.sandbox.syscalls import PathArgument, Use

_CONTINUE = 7
_CONTINUE_TO_RETURN = 24  # PTRACE_SYSCALL
_GET_REGISTERS = 0x4204
_SET_REGISTERS = 0x4205
_SEIZE = 0x4206
_LISTEN = 0x4208
_GENERAL_REGISTERS = 1
_OPTIONS = 0x10009F  # follow fork, vfork, clone, exec and seccomp; mark returns; kill them all if the tracer dies
_EVENT_EXEC = 4
_EVENT_SECCOMP = 7
_EVENT_STOP = 128
_RETURN_SIGNAL = signal.SIGTRAP | 0x80
_STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

_RED_ZONE = 128  # bytes below the stack pointer that the running function may use
_PATH_MAX = 4096
_SOCKET_PATH_MAX = 107
_UNIX_FAMILY = struct.pack("H", socket.AF_UNIX)
_INVALID = 2**64 - 1  # as a pointer or a descriptor, it makes the call fail before it does anything


@dataclass
class _Call:
    """A call that the tracer has to see again when it returns."""

    name: str
    arguments: list[int]  # as the program passed them
    replaced: dict[int, int] = field(default_factory=dict)  # new values, by position
    changed_paths: list[str] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)
    result: int | None = None  # to report in place of the kernel's


class _Thread:
    """A stopped thread's registers and memory."""

    def __init__(self, thread_id: int, cpu: syscalls.Architecture) -> None:
        self.id = thread_id
        self.registers = (ctypes.c_uint64 * cpu.register_count)()
        self._buffer = (ctypes.c_uint64 * 2)(ctypes.addressof(self.registers), ctypes.sizeof(self.registers))
        libc.call("ptrace", _GET_REGISTERS, thread_id, _GENERAL_REGISTERS, self._buffer)
        self._free_address = self.registers[cpu.stack_pointer] - _RED_ZONE

    def store_registers(self) -> None:
        libc.call("ptrace", _SET_REGISTERS, self.id, _GENERAL_REGISTERS, self._buffer)

    @contextmanager
    def _memory(self) -> Iterator[int]:
        descriptor = os.open(f"/proc/{self.id}/mem", os.O_RDWR)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, address: int, length: int) -> bytes:
        with self._memory() as memory:
            return os.pread(memory, length, ctypes.c_int64(address).value)

    def push(self, data: bytes) -> int:
        """Writes below the thread's stack, and returns the address."""
        self._free_address = (self._free_address - len(data)) & ~15
        with self._memory() as memory:
            os.pwrite(memory, data, self._free_address)
        return self._free_address

    def location_of(self, descriptor: int) -> str:
        name = "cwd" if descriptor == syscalls.AT_FDCWD else f"fd/{descriptor}"
        return os.readlink(f"/proc/{self.id}/{name}")


def _use_of_open(flags: int) -> Use:
    if flags & os.O_PATH or not flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
        return Use.READ
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Use.CREATE
    return Use.OVERWRITE if flags & os.O_TRUNC else Use.WRITE


def _follows_link(argument: PathArgument, flags: int) -> bool:
    if argument.use is Use.OPEN:
        return not flags & os.O_NOFOLLOW and _use_of_open(flags) is not Use.CREATE
    if argument.follows_link:
        return not flags & syscalls.AT_SYMLINK_NOFOLLOW
    return bool(flags & syscalls.AT_SYMLINK_FOLLOW)


def _leads_to(name: str, location: str, follows_link: bool) -> bool:
    """Whether the kernel would find the location by the name that the program gave."""
    if name == location or (name.startswith("/proc/") and location.startswith("/proc/")):
        return True
    with suppress(OSError):
        return os.path.samestat(os.stat(name, follow_symlinks=follows_link), os.lstat(location))
    return False


class Tracer:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.mirror = Mirror(spec)
        self.cpu = syscalls.architecture()
        self.calls = self.cpu.calls()
        self.running: dict[int, _Call] = {}  # by thread
        self.opened_folders: dict[str, str] = {}  # the location that each was last opened at, by path

    def attach(self, process_id: int) -> None:
        libc.call("ptrace", _SEIZE, process_id, 0, _OPTIONS)

    def resume(self, thread_id: int, status: int) -> None:
        """Handles a stop that `waitpid` reported."""
        event, stop_signal = status >> 16, os.WSTOPSIG(status)
        request, delivered_signal = _CONTINUE, 0
        with suppress(ProcessLookupError):  # it may be killed at any time
            if event == _EVENT_SECCOMP:
                request = _CONTINUE_TO_RETURN if self._entering(_Thread(thread_id, self.cpu)) else _CONTINUE
            elif event == _EVENT_STOP and stop_signal in _STOP_SIGNALS:
                request = _LISTEN
            elif event == _EVENT_EXEC:
                self.running.pop(thread_id, None)  # it does not return
            elif stop_signal == _RETURN_SIGNAL:
                self._returning(_Thread(thread_id, self.cpu), self.running.pop(thread_id))
            elif not event:
                delivered_signal = stop_signal
            libc.call("ptrace", request, thread_id, 0, delivered_signal)

    def _entering(self, thread: _Thread) -> bool:
        """Returns whether the call has to stop again when it returns."""
        name, paths = self.calls[thread.registers[self.cpu.number] & 0xFFFFFFFF]
        call = _Call(name, [thread.registers[register] for register in self.cpu.arguments])
        for argument in paths:
            try:
                self._redirect(thread, call, argument)
            except OSError as error:
                call.result = -(error.errno or errno.EIO)
                positions = (argument.path, argument.descriptor)
                call.replaced |= {position: _INVALID for position in positions if position is not None}
        if not call.replaced and not call.changed_paths:
            return False
        for position, value in call.replaced.items():
            thread.registers[self.cpu.arguments[position]] = value
        thread.store_registers()
        self.running[thread.id] = call
        return True

    def _returning(self, thread: _Thread, call: _Call) -> None:
        result = ctypes.c_int64(thread.registers[self.cpu.result]).value if call.result is None else call.result
        if result == -errno.EXDEV and self.spec.landlock_abi < 2:
            result = self._move_between_folders(call)
        for position in call.replaced:  # the program expects its registers back
            thread.registers[self.cpu.arguments[position]] = call.arguments[position]
        thread.registers[self.cpu.result] = result
        thread.store_registers()
        for path in call.changed_paths:
            self.mirror.forget(path)

    def _move_between_folders(self, call: _Call) -> int:
        """Does a rename or link that Landlock denies before Linux 5.19, even in scratch. Returns the call's result."""
        scratch = (f"{self.spec.disk.root}/", f"{self.spec.memory.root}/")
        if len(call.locations) != 2 or not all(location.startswith(scratch) for location in call.locations):
            return -errno.EXDEV
        source, target = call.locations
        try:
            if call.name.startswith("link"):
                os.link(source, target, follow_symlinks=False)
            elif call.name == "renameat2" and call.arguments[4] and os.path.lexists(target):
                return -errno.EXDEV  # a flag forbids replacing it
            else:
                os.rename(source, target)
        except OSError as error:
            return -(error.errno or errno.EIO)
        return 0

    def _redirect(self, thread: _Thread, call: _Call, argument: PathArgument) -> None:
        given = self._given_name(thread, call, argument)
        descriptor = syscalls.AT_FDCWD
        if argument.descriptor is not None:
            descriptor = ctypes.c_int(call.arguments[argument.descriptor]).value
        if not given or argument.path is None:
            if argument.use is Use.SET_METADATA and argument.descriptor is not None:
                self._guard_descriptor(call, argument.descriptor, thread.location_of(descriptor))
            return
        name = given if given.startswith("/") else os.path.join(thread.location_of(descriptor), given)
        flags = 0 if argument.flags is None else call.arguments[argument.flags]
        follows_link = _follows_link(argument, flags)
        use = _use_of_open(flags) if argument.use is Use.OPEN else argument.use
        names_folder = name.endswith("/")
        path = self.mirror.resolve(name.rstrip("/"), follows_link or (names_folder and use is Use.READ), thread.id)
        if argument.use is Use.OPEN and flags & os.O_DIRECTORY:
            location = self._open_folder(path, flags, is_going_up=given == "..")
        else:
            location = self.mirror.prepare(path, use)
        call.locations.append(location)
        is_reading = use in (Use.READ, Use.ENTER)
        if not is_reading:
            call.changed_paths.append(path)
        # A change gets the resolved name, so that the kernel acts on exactly the file that was checked.
        if (is_reading or location.startswith("/proc/")) and _leads_to(name, location, follows_link):
            return
        if argument.is_socket:
            address = _UNIX_FAMILY + os.fsencode(self._short_name(location)) + b"\0"
            call.replaced |= {argument.path: thread.push(address), argument.path + 1: len(address)}
        else:
            call.replaced[argument.path] = thread.push(os.fsencode(location) + (b"/\0" if names_folder else b"\0"))

    def _given_name(self, thread: _Thread, call: _Call, argument: PathArgument) -> str:
        """Returns the path in the program's memory, which is empty if the call names no file."""
        if argument.path is None or not (address := call.arguments[argument.path]):
            return ""
        if argument.is_socket:
            data = thread.read(address, min(call.arguments[argument.path + 1] & 0xFFFFFFFF, _PATH_MAX))
            data = data[len(_UNIX_FAMILY) :] if data.startswith(_UNIX_FAMILY) else b""
        else:
            data = thread.read(address, _PATH_MAX)
        return os.fsdecode(data.partition(b"\0")[0])

    def _guard_descriptor(self, call: _Call, position: int, location: str) -> None:
        """A descriptor cannot be pointed at a copy, so a change to a real file's mode or times is skipped."""
        if self.mirror.is_mirrored(location) and location.startswith("/") and os.path.lexists(location):
            call.replaced[position] = _INVALID
            call.result = 0

    def _open_folder(self, path: str, flags: int, is_going_up: bool) -> str:
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            return self.mirror.for_unnamed_file(path)
        # `rm -r` gives up if ".." is not the inode that it came from, though that folder has been expanded since.
        if not is_going_up or path not in self.opened_folders:
            self.opened_folders[path] = self.mirror.prepare(path, Use.READ)
        return self.opened_folders[path]

    def _short_name(self, location: str) -> str:
        """Returns a name for a socket that fits into a sockaddr."""
        if len(os.fsencode(location)) <= _SOCKET_PATH_MAX:
            return location
        shortcut = f"{tempfile.mkdtemp(dir=self.spec.memory.root)}/to"
        os.symlink(os.path.dirname(location), shortcut)
        return f"{shortcut}/{os.path.basename(location)}"
