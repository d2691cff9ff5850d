"""`kperf ingest` on nsys exports of millions of launches, beside `nsys stats`."""

import argparse
import math
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from harness import KPERF, ROOT, in_turn, ingest, run

ACTIVITY = "CUPTI_ACTIVITY_KIND_"


def lengthen(source, target, launches):
    """Plays the export again and again, until it holds that many kernel launches."""
    shutil.copyfile(source, target)
    with closing(sqlite3.connect(target, isolation_level=None)) as db:
        db.execute("pragma journal_mode = off")
        db.execute("attach ? as one", (str(source),))
        count, last = db.execute(f"select count(*), max(end) from one.{ACTIVITY}KERNEL").fetchone()
        [(correlation,)] = db.execute(f"select max(correlationId) from one.{ACTIVITY}RUNTIME")
        plays, length = math.ceil(launches / count), last + 5_000_000
        moved = {"start": f"start + play * {length}", "end": f"end + play * {length}"}
        moved["correlationId"] = f"correlationId + play * {correlation + 1}"
        for table in (f"{ACTIVITY}KERNEL", f"{ACTIVITY}MEMSET", f"{ACTIVITY}RUNTIME", "NVTX_EVENTS"):
            columns = [
                moved.get(name, name) for (name,) in db.execute("select name from pragma_table_info(?)", (table,))
            ]
            db.execute(
                f"with recursive plays(play) as (select 1 union all select play + 1 from plays limit {plays - 1}) "
                f"insert into main.{table} select {', '.join(columns)} from plays cross join one.{table}"
            )
        db.execute(f"update ANALYSIS_DETAILS set duration = {plays * length}, stopTime = startTime + {plays * length}")
    os.sync()  # or the disk would still be busy with it while the first side is timed
    return target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsys", required=True, help="the nsys program")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    eager, graph = ROOT / "data/demo/legacy.sqlite", ROOT / "tests/fixtures/h200/graph-node.sqlite"
    print("kperf --help:", *in_turn(9, lambda: run([*KPERF, "--help"])))
    print(f"database after the original export: {ingest(eager)[1]:,} bytes")
    with tempfile.TemporaryDirectory() as folder:
        big = lengthen(eager, Path(folder) / "big.sqlite", 1_000_000)
        ours, theirs = in_turn(
            args.rounds, lambda: ingest(big)[0], lambda: run([args.nsys, "stats", "-r", "nvtx_gpu_proj_sum", big])
        )
        print(f"1M launches ({big.stat().st_size / 1e6:.0f} MB): kperf {ours}; nsys stats {theirs}")
        print(f"  {theirs.seconds / ours.seconds:.1f} times as fast")
        replays = lengthen(graph, Path(folder) / "graph.sqlite", 1_000_000)
        print("1M launches in graph replays:", *in_turn(args.rounds, lambda: ingest(replays)[0]))
        parts = [lengthen(eager, Path(folder) / f"part{n}.sqlite", 200_000 + 3000 * n) for n in range(12)]
        one, two = in_turn(args.rounds, lambda: ingest(*parts, "-j1")[0], lambda: ingest(*parts, "-j2")[0])
        print(f"12 files of 0.2M launches: one job {one.seconds:.2f} s, two jobs {two.seconds:.2f} s")
        cost, size = ingest(lengthen(eager, big, 10_000_000))
        print(f"10M launches: {cost}, {cost.seconds / ours.seconds:.1f} times as long; database {size:,} bytes")


if __name__ == "__main__":
    main()
