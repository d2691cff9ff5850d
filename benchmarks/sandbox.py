"""Times what each tier of the sandbox adds to a trial. It prints a Markdown table of medians.

python benchmarks/sandbox.py [ROUNDS]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from kperf.runner.sandbox import session

FILES = 5000
READ_FILES = f"""import sys, time
began = time.perf_counter()
for number in range({FILES}):
    open(f"{{sys.argv[1]}}/{{number}}.jpg", "rb").read()
print(1e6 * (time.perf_counter() - began) / {FILES})
"""


def row(sandbox, folder, rounds):
    log = folder / "log"

    def seconds(*command):
        return statistics.median(sandbox.run(command, log).seconds for _ in range(rounds))

    def read_us():
        sandbox.run([sys.executable, "-c", READ_FILES, str(folder)], log)
        return float(log.read_text().split()[-1])

    per_file_us = statistics.median(read_us() for _ in range(rounds))
    import_s = seconds(sys.executable, "-c", "import torch")
    return f"| {sandbox.tier} | {seconds('true'):.2f} | {import_s:.2f} | {per_file_us:.0f} |"


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    print("| Tier | Empty program, s | `import torch`, s | Reading a small file, µs |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name, session.opened(is_wanted=False) as sandbox:
        for number in range(FILES):
            Path(name, f"{number}.jpg").write_bytes(bytes(1000))
        print(row(sandbox, Path(name), rounds))
        while sandbox.use_next_tier():
            print(row(sandbox, Path(name), rounds))
