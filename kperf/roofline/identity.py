"""Tells which GPU a file means: the one that the user names, or else the file's, whose name may be missing or wrong."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec

from kperf.parsing import files
from kperf.records import Reading, ReadOptions, ReportedGpu
from kperf.roofline.hardware import Catalog, Profile, bundled, from_report, slug

# What a driver says when it lacks the board's name. A real name with no profile is another product, however alike.
_VAGUE = re.compile(r"(amd |nvidia )?(radeon graphics|graphics device|device (0x)?[0-9a-f]{4}|n/a|unknown)?", re.I)
# Drivers report less than the nominal memory: ECC and firmware take up to an eighth.
_USABLE = (0.87, 1.02)
_DIFFER = "Its GPUs differ, and the file does not say which they are; pass --hardware."


class Device(msgspec.Struct, forbid_unknown_fields=True):
    sms: int
    memory_gib: int
    capability: str
    shares_memory: bool = False  # with the CPU, so the size that a driver reports is a setting
    wgps: int | None = None  # pairs of compute units, which HIP counts on RDNA

    def fits(self, gpu: ReportedGpu) -> bool:
        return bool(gpu.sms) and gpu.capability == self.capability and not self.contradicts(gpu)

    def contradicts(self, gpu: ReportedGpu) -> bool:
        """A figure that the file does not state contradicts nothing."""
        if gpu.sms and gpu.sms not in (self.sms, self.wgps):
            return True
        if self.shares_memory or not gpu.memory_bytes:
            return False
        least, most = (share * self.memory_gib * 2**30 for share in _USABLE)
        return not least <= gpu.memory_bytes <= most


@cache
def devices() -> dict[str, Device]:
    return msgspec.convert(files.read_toml(files.DATA / "hardware.toml")["device"], dict[str, Device])


def is_vague(name: str) -> bool:
    return bool(_VAGUE.fullmatch(name.strip()))


def fitting(gpu: ReportedGpu) -> list[Profile]:
    return [bundled()[name] for name, device in devices().items() if device.fits(gpu)]


def identified(reading: Reading, options: ReadOptions, catalog: Catalog) -> Reading:
    """With the GPU and the model that the user named in place of the file's."""
    named: dict[str, Any] = {
        key: value for key, value in (("gpu", options.hardware), ("model", options.model)) if value
    }
    if options.hardware:
        reading = replace(
            reading, gpus=[], warnings=[*reading.warnings, *_other_gpus(reading, options.hardware, catalog)]
        )
    if named:
        rows = [row._replace(subject=row.subject._replace(**named)) for row in reading.measurements]
        reading = replace(reading, measurements=rows)
    return _with_gpus_named(reading, catalog)


def _other_gpus(reading: Reading, hardware: str, catalog: Catalog) -> Iterator[str]:
    wanted = catalog.find(hardware)
    builtin = Catalog()
    fitted = {gpu.name: _candidates(gpu) for gpu in reading.gpus if is_vague(gpu.name) or _belied(gpu, builtin)}
    for name in sorted({row.subject.gpu for row in reading.measurements if row.subject.gpu is not None}):
        own = fitted.get(name, list(filter(None, [builtin.find(name)])))
        if wanted and own and not any(_stands_for(wanted, profile) for profile in own):
            yield (
                f"The file names another GPU, {own[0].reported_names[0] if name in fitted else name}, than --hardware "
                f"{hardware}. Its times are judged against floors that are not its own; leave --hardware out for those."
            )


def _stands_for(wanted: Profile, own: Profile) -> bool:
    """A user's profile, such as `h100-calibrated`, is known by its spelling. Two bundled ones are two products."""
    if wanted.name in bundled():
        return wanted.name == own.name
    spellings = [slug(each) for each in (own.name, *own.reported_names)]
    return any(spelling in slug(ours) for spelling in spellings for ours in (wanted.name, *wanted.reported_names))


def _belied(gpu: ReportedGpu, catalog: Catalog) -> bool:
    """Whether the file's figures contradict the bundled profile that its name gives."""
    profile = catalog.find(gpu.name)
    device = devices().get(profile.name) if profile and profile.source == "bundled" else None
    return device is not None and device.contradicts(gpu)


def _candidates(gpu: ReportedGpu) -> list[Profile]:
    """The profiles that fit. A name that is wrong about the part still tells an H100 from an H800."""
    fits = fitting(gpu)
    family = slug(gpu.name).partition("-")[0]
    return [profile for profile in fits if profile.name.partition("-")[0] == family] or fits


def reported_profiles(reading: Reading, catalog: Catalog) -> list[Profile]:
    """A profile from what the file reports, for each GPU that has none."""
    unknown = (from_report(gpu) for gpu in reading.gpus if not catalog.find(gpu.name))
    return list({each.name: each for each in reversed(list(unknown)) if each}.values())


def _with_gpus_named(reading: Reading, catalog: Catalog) -> Reading:
    """Renames each GPU whose name is vague, or is contradicted by its figures. An empty name becomes None."""
    names: dict[str | None, str | None] = {"": None}
    warnings = list(reading.warnings)
    for name in dict.fromkeys(gpu.name for gpu in reading.gpus if gpu.sms and is_vague(gpu.name)):
        if (claimed := catalog.find(name)) and claimed.source == "user":
            continue
        alike = [gpu for gpu in reading.gpus if gpu.name == name]
        fits = fitting(alike[0])
        if any(fitting(gpu) != fits for gpu in alike):
            warnings.append(_DIFFER)
            continue
        called = f"calls its GPU only {name!r}" if name else "does not name its GPU"
        figures = f"{_size(alike[0])}, capability {alike[0].capability or 'unknown'}"
        warnings.append(_verdict(f"The file {called} ({figures})", fits))
        if len(fits) == 1:
            names[name] = fits[0].reported_names[0]
    for name in dict.fromkeys(gpu.name for gpu in reading.gpus if _belied(gpu, catalog)):
        names[name], warning = _corrected([gpu for gpu in reading.gpus if gpu.name == name], catalog)
        warnings.extend(filter(None, [warning]))
    rows = [
        row._replace(subject=row.subject._replace(gpu=names[row.subject.gpu])) if row.subject.gpu in names else row
        for row in reading.measurements
    ]
    gpus = [gpu for gpu in reading.gpus if gpu.name not in names]
    return replace(reading, measurements=rows, gpus=gpus, warnings=warnings)


def _corrected(alike: list[ReportedGpu], catalog: Catalog) -> tuple[str, str | None]:
    """The name to store for GPUs that are not what they are called, and the warning to give.

    Unless one profile fits, the name gains the GPU's size, so that it leads to no bundled profile's floors.
    """
    gpu = alike[0]
    if len({_size(each) for each in alike}) > 1:
        return f"{gpu.name} (several sizes)", _DIFFER
    sized = f"{gpu.name} ({_size(gpu)})"
    fits = _candidates(gpu)
    if catalog.find(sized):
        return sized, None
    named = catalog.name_of(gpu.name)
    device = devices()[named]
    start = (
        f"The file calls its GPU {gpu.name!r}, but it has {_size(gpu)} where the profile {named} has "
        f"{device.sms} SMs, {device.memory_gib} GiB. It is a slice or another part"
    )
    return fits[0].reported_names[0] if len(fits) == 1 else sized, _verdict(start, fits)


def _size(gpu: ReportedGpu) -> str:
    sms = f"{gpu.sms} SMs" if gpu.sms else ""
    memory = f"{gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else ""
    return ", ".join(filter(None, (sms, memory)))


def _verdict(start: str, fits: list[Profile]) -> str:
    if len(fits) == 1:
        products = " or ".join(fits[0].reported_names)
        return f"{start}. Only the profile {fits[0].name} fits ({products}), so it is used; --hardware names another."
    if fits:
        return f"{start}, and several profiles fit; pass --hardware with one of {', '.join(p.name for p in fits)}."
    return f"{start}, and no profile fits; pass --hardware."
