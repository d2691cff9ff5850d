"""Builds the traces of a small job by simulating it, so that its waits are known exactly. Times are in µs."""

import json
from pathlib import Path

from tests.support import Export, PyTorch, write

KERNEL = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)"


class Job:
    """Each host runs ahead of its GPU, and waits for it at the end of a step."""

    def __init__(self, size=4, gpu="NVIDIA H100 80GB HBM3"):
        self.ranks = range(size)
        self.traces = [PyTorch(gpu) for _ in self.ranks]
        self.host, self.gpu, self.began = ([0.0] * size for _ in range(3))
        self.steps, self.sequences = 0, {}

    def _launch(self, rank, name, start, end, **args):
        self.traces[rank].kernel(name, start, end, self.host[rank] + 1, grid=1056)
        self.traces[rank].events[-1]["args"] |= args
        self.host[rank] += 5
        self.gpu[rank] = end

    def _ready(self, rank):
        return max(self.gpu[rank], self.host[rank] + 5)

    def compute(self, time_us, slow=None, name="sm90_xmma_gemm"):
        for rank in self.ranks:
            self._launch(rank, name, self._ready(rank), self._ready(rank) + (slow or {}).get(rank, time_us))
        return self

    def load(self, times_us):
        for rank, time_us in times_us.items():
            self.traces[rank].range("read_shard", self.host[rank], self.host[rank] + time_us)
            self.host[rank] += time_us
        return self

    def _communicate(self, among, time_us, group, size, described):
        end = max(map(self._ready, among)) + time_us
        number = self.sequences[group[0], group[-1]] = self.sequences.get((group[0], group[-1]), 0) + 1
        for rank in among:
            args = {"In msg nelems": size // 4, "Out msg nelems": size // 4, "dtype": "Float", "Seq": number}
            args |= {"Group size": len(group), "Process Group Name": str(group), "Process Group Ranks": str(group)}
            self.traces[rank].op("record_param_comms", self.host[rank], self.host[rank] + 4, **args | described(rank))
            self._launch(rank, KERNEL, self._ready(rank), end)
        return self

    def collective(self, time_us, size=1 << 24, kind="allreduce", group=None):
        group = list(group or self.ranks)
        return self._communicate(group, time_us, group, size, lambda rank: {"Collective name": kind})

    def send(self, source, target, time_us, size=1 << 20):
        ends = {source: {"Collective name": "send", "Dst Rank": target}}
        ends[target] = {"Collective name": "recv", "Src Rank": source}
        return self._communicate([source, target], time_us, list(self.ranks), size, ends.get)

    def step(self):
        self.steps += 1
        for rank, trace in enumerate(self.traces):
            trace.call("cudaDeviceSynchronize", self.host[rank], self._ready(rank) + 1)
            self.host[rank] = self._ready(rank) + 2
            trace.range(f"ProfilerStep#{self.steps}", self.began[rank], self.host[rank])
            self.began[rank] = self.host[rank]
        return self

    def save(
        self,
        folder,
        name="rank{}",
        *,
        only=None,
        ahead=None,
        since=None,
        hosts=None,
        gpus=8,
        devices=None,
        numbered=True,
    ):
        """Writes each rank's trace. By rank, `ahead` sets the clock forward, and `since` drops what began earlier.

        `hosts` names each rank's machine, or none if it is empty. `devices` gives each rank's GPU.
        """
        for rank in only or self.ranks:
            events = [
                event
                | {"ts": event["ts"] + (ahead or {}).get(rank, 0)}
                | {"args": {key: value for key, value in event["args"].items() if numbered or key != "Seq"}}
                for event in self.traces[rank].events
                if event["ts"] >= (since or {}).get(rank, 0)
            ]
            for event in events if devices else ():
                if event["cat"] == "kernel":
                    event["args"]["device"] = devices[rank]
            header = {"distributedInfo": {"rank": rank, "world_size": len(self.ranks)}, "traceName": str(folder)}
            header |= {"deviceProperties": [{"id": index, "name": self.traces[rank].gpu} for index in range(gpus)]}
            header |= {"host_name": "node" if hosts is None else hosts[rank]} if hosts != "" else {}
            write(Path(folder, f"{name.format(rank)}.json"), json.dumps(header | {"traceEvents": events}))
        return Path(folder).absolute()


def training(slow=None, steps=5, size=4, time_us=1000):
    """Returns a job of three layers of `time_us`, each with an all-reduce of about 200 µs.

    `slow` overrides the layer time for some ranks.
    """
    job = Job(size)
    for step in range(steps):
        for layer in range(3):
            slow_times = slow(step) if callable(slow) else slow
            job.compute(time_us, slow_times).collective(200 + 37 * ((5 * step + layer) ** 2 % 7 - 3))
        job.step()
    return job


def two_ranks_in_one_export():
    export = Export("NVIDIA H100 80GB HBM3")
    for step in range(4):
        start = 1000 * step
        for pid, time_us in ((1, 100), (2, 800)):
            on = {"pid": pid, "device": pid - 1}
            export.range("step", start, start + 990, pid=pid)
            export.kernel("my_kernel", start + 10, start + 10 + time_us, start + 1, **on)
            export.kernel("ncclDevKernel_AllGather_RING_LL", start + 10 + time_us, start + 900, start + 5, **on)
    return export.save(Path("two.sqlite"))
