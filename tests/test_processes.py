"""Running one command: its log, its wall time, and what it leaves running."""

import os
import subprocess
import sys
import time

import psutil

from kperf.runner import processes


def test_the_log_holds_no_secret_of_the_command_or_the_environment(tmp_path):
    script = 'set -x; echo "$2" "$HF_TOKEN"; printf "\\377 end"'
    processes.run(["sh", "-c", script, "sh", "--token", "first-one"], tmp_path / "log", {"HF_TOKEN": "second-one"})
    assert (tmp_path / "log").read_bytes().split(b"\n") == [
        f"$ sh -c '{script}' sh --token ***".encode(),
        b"+ echo *** ***",
        b"*** ***",
        b"+ printf \\377 end",
        b"\xff end",
    ]


def test_the_log_fills_while_the_program_runs(tmp_path):
    log = tmp_path / "log"
    command = ["sh", "-c", "echo one; printf two; sleep 60"]
    ended = processes.run(command, log, should_stop=lambda seconds: log.read_text().endswith("\none\ntwo"))
    assert ended.status is None


def test_a_large_output_arrives_whole(tmp_path):
    processes.run(["sh", "-c", "seq 300000; head -c 3000000 /dev/zero"], tmp_path / "log")
    numbers = "".join(f"{number}\n" for number in range(1, 300_001))
    assert (tmp_path / "log").read_text().partition("\n")[2] == numbers + "\0" * 3_000_000


def test_output_that_is_slow_to_redact_does_not_count_as_wall_time(tmp_path):
    began = time.perf_counter()
    ended = processes.run(["sh", "-c", "yes 'key=a key=b key=c TOKEN=abc' | head -n 80000"], tmp_path / "log")
    assert ended.seconds < (time.perf_counter() - began) / 3
    assert (tmp_path / "log").read_text().partition("\n")[2] == "key=a key=b key=c TOKEN=***\n" * 80000


def test_a_program_on_a_terminal_still_has_one():
    script = "from kperf.runner import processes; processes.run(['sh', '-c', 'test -t 1 && echo TOKEN=abc'], None)"
    screen, terminal = os.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=terminal, check=True)
    assert os.read(screen, 100) == b"TOKEN=***\r\n"
    os.close(screen)
    os.close(terminal)


def test_a_prefix_runs_but_is_not_logged(tmp_path):
    processes.run(["printenv", "GREETING"], tmp_path / "log", prefix=["env", "GREETING=hello"])
    assert (tmp_path / "log").read_text() == "$ printenv GREETING\nhello\n"


def test_a_descendant_with_its_own_session_and_environment_is_killed(tmp_path):
    log = tmp_path / "log"
    script = "env -i setsid sh -c 'echo $$; exec sleep 60' & wait"
    processes.run(["sh", "-c", script], log, should_stop=lambda seconds: log.read_text().count("\n") > 1)
    pid = int(log.read_text().splitlines()[1])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
