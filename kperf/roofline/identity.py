"""Identifies a file's GPU: the one that the user names, or else the file's, whose name may be missing or wrong."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec

from kperf.parsing import files
from kperf.records import Reading, ReadOptions, ReportedGpu
from kperf.roofline.hardware import Catalog, Profile, bundled, from_report, slug

# What a driver reports when it lacks the board's name. A real name with no profile is another GPU, however similar.
_VAGUE = re.compile(r"(amd |nvidia )?(radeon graphics|graphics device|device (0x)?[0-9a-f]{4}|n/a|unknown)?", re.I)
# Drivers report less than the nominal memory: ECC and firmware take up to an eighth.
_USABLE_MEMORY_RANGE = (0.87, 1.02)
_GPUS_DIFFER = "Its GPUs differ, and the file does not say which they are; pass --hardware."


class Device(msgspec.Struct, forbid_unknown_fields=True):
    sms: int
    memory_gib: int
    capability: str
    reported_mib: int | None = None  # what the driver reports, if that is less
    shares_memory: bool = False  # with the CPU, so the size that the driver reports is only a setting
    wgps: int | None = None  # pairs of compute units, which HIP counts on RDNA

    def fits(self, gpu: ReportedGpu) -> bool:
        return bool(gpu.sms) and self.has_capability(gpu.capability) and not self.contradicts(gpu)

    def has_capability(self, capability: str | None) -> bool:
        """An AMD GPU's stepping, the third number, is compared only if both have one."""
        pairs = zip(self.capability.split("."), (capability or "").split("."), strict=False)
        return all(ours == theirs for ours, theirs in pairs)

    def contradicts(self, gpu: ReportedGpu) -> bool:
        """Returns whether the reported SM count or memory size rules out this device.

        A missing value rules out nothing.
        """
        if gpu.sms and gpu.sms not in (self.sms, self.wgps):
            return True
        if self.shares_memory or not gpu.memory_bytes:
            return False
        min_bytes, max_bytes = (share * self.memory_gib * 2**30 for share in _USABLE_MEMORY_RANGE)
        return not min_bytes <= gpu.memory_bytes <= max_bytes


@cache
def devices() -> dict[str, Device]:
    return msgspec.convert(files.read_toml(files.DATA / "hardware.toml")["device"], dict[str, Device])


def memory_bytes(profile: Profile) -> int | None:
    """Returns the memory that the driver reports. A user's profile gets that of the bundled one whose GPU it names."""
    named = filter(None, map(Catalog().find, (profile.name, *profile.reported_names)))
    device = next(filter(None, (devices().get(known.name) for known in named)), None)
    return (device.reported_mib or device.memory_gib * 2**10) * 2**20 if device else None


def is_vague(name: str) -> bool:
    return bool(_VAGUE.fullmatch(name.strip()))


def fitting(gpu: ReportedGpu) -> list[Profile]:
    return [bundled()[name] for name, device in devices().items() if device.fits(gpu)]


def identified(reading: Reading, options: ReadOptions, catalog: Catalog) -> Reading:
    """Returns the reading with the GPU and the model that the user named in place of the file's."""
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
    """Yields a warning for each GPU in the file that is not the one that --hardware names."""
    wanted = catalog.find(hardware)
    builtin = Catalog()
    fitted = {
        gpu.name: _candidates(gpu) for gpu in reading.gpus if is_vague(gpu.name) or _name_is_contradicted(gpu, builtin)
    }
    for name in sorted({row.subject.gpu for row in reading.measurements if row.subject.gpu is not None}):
        file_profiles = fitted.get(name, list(filter(None, [builtin.find(name)])))
        if wanted and file_profiles and not any(_is_same_gpu(wanted, profile) for profile in file_profiles):
            other = file_profiles[0].reported_names[0] if name in fitted else name
            yield (
                f"The file names another GPU, {other}, than --hardware "
                f"{hardware}. Its times are judged against floors that are not its own; leave --hardware out for those."
            )


def _is_same_gpu(wanted: Profile, file_profile: Profile) -> bool:
    """Returns whether `wanted` is a profile of the same GPU.

    A user's profile, such as `h100-calibrated`, is recognised by its name. Two bundled profiles are two different GPUs.
    """
    if wanted.name in bundled():
        return wanted.name == file_profile.name
    spellings = [slug(name) for name in (file_profile.name, *file_profile.reported_names)]
    return any(spelling in slug(ours) for spelling in spellings for ours in (wanted.name, *wanted.reported_names))


def _name_is_contradicted(gpu: ReportedGpu, catalog: Catalog) -> bool:
    """Returns whether the reported SM count or memory contradicts the bundled profile of the reported name."""
    profile = catalog.find(gpu.name)
    device = devices().get(profile.name) if profile and profile.source == "bundled" else None
    return device is not None and device.contradicts(gpu)


def _candidates(gpu: ReportedGpu) -> list[Profile]:
    """Returns the profiles that fit, preferring the named family: even a wrong name tells an H100 from an H800."""
    fits = fitting(gpu)
    family = slug(gpu.name).partition("-")[0]
    return [profile for profile in fits if profile.name.partition("-")[0] == family] or fits


def reported_profiles(reading: Reading, catalog: Catalog) -> list[Profile]:
    """Returns a profile built from what the file reports, for each GPU that has none, or a poorer one of that kind."""
    profiles: dict[str, Profile] = {}
    for gpu in reading.gpus:
        if not (reported := from_report(gpu)):
            continue
        known = profiles.get(reported.name) or catalog.find(gpu.name)
        if known is None:
            profiles[reported.name] = reported
        elif known.source == "reported" and reported.ceilings.keys() - known.ceilings.keys():
            profiles[known.name] = replace(known, ceilings={**reported.ceilings, **known.ceilings})
    return list(profiles.values())


def _with_gpus_named(reading: Reading, catalog: Catalog) -> Reading:
    """Renames each GPU whose name is vague, or contradicts its SM count or memory. An empty name becomes None."""
    names: dict[str | None, str | None] = {"": None}
    warnings = list(reading.warnings)
    for name in dict.fromkeys(gpu.name for gpu in reading.gpus if gpu.sms and is_vague(gpu.name)):
        if (claimed := catalog.find(name)) and claimed.source == "user":
            continue
        same_name = [gpu for gpu in reading.gpus if gpu.name == name]
        fits = fitting(same_name[0])
        if any(fitting(gpu) != fits for gpu in same_name):
            warnings.append(_GPUS_DIFFER)
            continue
        called = f"calls its GPU only {name!r}" if name else "does not name its GPU"
        figures = f"{_size(same_name[0])}, capability {same_name[0].capability or 'unknown'}"
        warnings.append(_fit_message(f"The file {called} ({figures})", fits))
        if len(fits) == 1:
            names[name] = fits[0].reported_names[0]
    for name in dict.fromkeys(gpu.name for gpu in reading.gpus if _name_is_contradicted(gpu, catalog)):
        names[name], warning = _corrected([gpu for gpu in reading.gpus if gpu.name == name], catalog)
        warnings.extend(filter(None, [warning]))
    rows = [
        row._replace(subject=row.subject._replace(gpu=names[row.subject.gpu])) if row.subject.gpu in names else row
        for row in reading.measurements
    ]
    gpus = [gpu for gpu in reading.gpus if gpu.name not in names]
    return replace(reading, measurements=rows, gpus=gpus, warnings=warnings)


def _corrected(same_name: list[ReportedGpu], catalog: Catalog) -> tuple[str, str | None]:
    """Returns the name to store for GPUs that are not what their name says, and a warning.

    Unless exactly one profile fits, the GPU's size is appended to the name, so that it matches no bundled profile.
    """
    gpu = same_name[0]
    if len({_size(other) for other in same_name}) > 1:
        return f"{gpu.name} (several sizes)", _GPUS_DIFFER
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
    return fits[0].reported_names[0] if len(fits) == 1 else sized, _fit_message(start, fits)


def _size(gpu: ReportedGpu) -> str:
    sms = f"{gpu.sms} SMs" if gpu.sms else ""
    memory = f"{gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else ""
    return ", ".join(filter(None, (sms, memory)))


def _fit_message(start: str, fits: list[Profile]) -> str:
    if len(fits) == 1:
        products = " or ".join(fits[0].reported_names)
        return f"{start}. Only the profile {fits[0].name} fits ({products}), so it is used; --hardware names another."
    if fits:
        choices = ", ".join(profile.name for profile in fits)
        return f"{start}, and several profiles fit; pass --hardware with one of {choices}."
    return f"{start}, and no profile fits; pass --hardware."
