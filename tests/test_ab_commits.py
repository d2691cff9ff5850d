"""`kperf ab --commits` runs each commit's own code or refuses. Each program notes its version in a file."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.support import unavailable
from tests.test_ab import git
from tests.test_gpu_tools import program

BUILD_IT = (
    "Add --build COMMAND to make it in each commit's worktree, "
    "or move it out of the checkout if both arms should share it"
)
BUILD = "mkdir -p build && cp run.sh build/app"


def script(version):
    return f'#!/bin/sh\necho {version} "$@" >> "$SEEN"\n'


def module(version):
    return f"import os\nprint({version!r}, file=open(os.environ['SEEN'], 'a'))\n"


def commit():
    git("add", ".")
    git("commit", "-qm", "m")


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """Two commits, `old` and `new`, in a checkout whose own files and build are of a third version."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    git("init", "-q")
    Path(".gitignore").write_text("build\n.venv\n*.so\ndata\n")
    Path("current").symlink_to(root / "run.sh")
    for version in ("old", "new", "checkout"):
        program(Path("run.sh"), script(version))
        program(Path("bin/tool"), script(version))
        program(Path("python/mine/__init__.py"), module(version))
        if version != "checkout":
            commit()
    program(Path("build/app"), script("checkout"))
    return root


def options(build):
    return ["ab", "--commits", "HEAD~1", "HEAD", "--rounds", 1, *(["--build", build] if build else [])]


def seen(cli, *command, build=None):
    cli(*options(build), "--", *command)
    return Path(os.environ["SEEN"]).read_text().splitlines()


def refusal(cli, *command, build=None):
    errors = cli.refuses(*options(build), "--", *command)
    assert not Path(os.environ["SEEN"]).exists()
    assert len(git("worktree", "list").splitlines()) == 1
    return errors.splitlines()[-1].removeprefix("error: ")


def filled(command, project):
    return [word.replace("ROOT", str(project)) for word in command]


BUILT_PROGRAM = [
    ["./build/app"],
    ["ROOT/build/app"],
    ["sh", "-c", "true && ./build/app > /dev/null"],
    ["sh", "-c", "cd build && ./app"],
    ["sh", "-c", '"$PWD/build/app"'],
    ["sh", "-c", "$(pwd)/build/app"],
    ["sh", "-c", "exec 'ROOT/build/app'"],
    ["sh", "-c", "ROOT/build/ap?"],
    ["sh", "-c", "${0#*=}", "--program=ROOT/build/app"],
    ["env", "APP=build/app", "sh", "-c", "$APP"],
    ["../project/build/app"],
]


@pytest.mark.parametrize("command", BUILT_PROGRAM, ids=" ".join)
def test_an_ignored_program_is_refused_until_it_is_built(cli, project, command):
    command = filled(command, project)
    assert refusal(cli, *command) == f"build/app is in your checkout but not in HEAD~1 or its build. {BUILD_IT}"
    assert seen(cli, *command, build=BUILD) == ["old", "new"]


def test_a_build_with_absolute_paths_stays_in_the_worktree(cli, project):
    build = f"mkdir {project}/build; cp {project}/run.sh {project}/build/app"
    assert seen(cli, "build/app", build=build) == ["old", "new"]
    assert Path("build/app").read_text() == script("checkout")


def test_what_the_command_removes_or_overwrites_is_not_linked(cli, project):
    program(Path("data/checkpoint"), "kept")
    program(Path("log.txt"), "kept")
    line = f"rm -rf data/* {project}/data; mkdir -p data; ./run.sh data > log.txt; cat log.txt"
    assert seen(cli, "sh", "-c", line) == ["old data", "new data"]
    assert (Path("data/checkpoint").read_text(), Path("log.txt").read_text()) == ("kept", "kept")


def test_a_build_that_installs_into_the_shared_environment_is_refused(cli, project):
    assert refusal(cli, "true", build="pip install -e .").startswith("--build installs into a Python environment")


def test_links_into_the_checkout_lead_into_the_worktree(cli, project, tmp_path):
    (tmp_path / "alias").symlink_to(project)
    Path("untracked").symlink_to("run.sh")
    assert seen(cli, "sh", "-c", f"./current; {tmp_path}/alias/run.sh; ./untracked") == ["old"] * 3 + ["new"] * 3


def test_the_path_leads_into_the_worktree(cli, project, tmp_path, monkeypatch):
    program(tmp_path / "outside/app", script("installed"))
    (tmp_path / "outside/linked").symlink_to(project / "run.sh")
    monkeypatch.setenv("PATH", f"{project}/bin:{project}/build:{tmp_path}/outside", prepend=":")
    assert refusal(cli, "app").startswith("build/app, which is `app` on the PATH, is in your checkout but not in")
    assert refusal(cli, "linked").startswith("`linked` on the PATH is a link to run.sh in your checkout; give that")
    assert (
        "warning: build/app is only in your checkout, so it is not on the PATH.\n" in cli(*options(None), "true").stderr
    )
    assert seen(cli, "sh", "-c", "tool; app", build=BUILD) == ["old", "old", "new", "new"]


@pytest.mark.parametrize(
    ("variable", "path", "reached"),
    [
        ("LD_LIBRARY_PATH", "bin", "on LD_LIBRARY_PATH"),
        ("PYTHONPATH", "bin", "on PYTHONPATH"),
        ("PLUGIN", "bin/libfast.so", "which PLUGIN names"),
    ],
)
def test_a_library_in_the_environment_must_be_built(cli, project, monkeypatch, variable, path, reached):
    Path("bin/libfast.so").write_text(script("checkout"))
    monkeypatch.setenv(variable, str(project / path))
    command = ["sh", "-c", f'last=${{{variable}##*:}}; sh "${{last%/libfast.so}}/libfast.so"']
    expected = f"bin/libfast.so, {reached}, is in your checkout but not in HEAD~1 or its build. {BUILD_IT}"
    assert refusal(cli, *command) == expected
    assert seen(cli, *command, build="cp run.sh bin/libfast.so") == ["old", "new"]


def test_a_binary_whose_rpath_is_the_checkout_is_refused(cli, project, tmp_path):
    if not shutil.which("cc"):
        unavailable("A C compiler")
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "build/libf.so"], input=b"int f() { return 0; }", check=True)
    link = ["cc", "-xc", "-", "-o", tmp_path / "app", "-Lbuild", "-lf", f"-Wl,-rpath,{project}/build"]
    subprocess.run(link, input=b"int f(); int main() { return f(); }", check=True)
    assert refusal(cli, tmp_path / "app").startswith("app loads build/libf.so from your checkout; use --build")


def test_a_script_that_names_the_checkout_is_refused(cli, project, tmp_path):
    wrapper = program(tmp_path / "wrapper.sh", f"#!/bin/sh\nexec {project}/run.sh\n")
    assert refusal(cli, wrapper) == (
        f"wrapper.sh names {project}/run.sh, so both commits would run your checkout's code; "
        "make that path relative to the working directory"
    )


def test_a_script_that_one_commit_lacks_is_refused(cli, project):
    program(Path("added.sh"), script("added"))
    commit()
    assert refusal(cli, "sh", "added.sh") == (
        "added.sh is in HEAD but not in HEAD~1. "
        "To run one version of it at both commits, copy it to a name that git does not track, and give that"
    )


def test_what_comes_from_the_checkout_is_said_and_recorded(cli, project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    program(Path("data/my input.txt"), "input")
    (tmp_path / "beside.txt").write_text("beside")
    program(Path("driver.sh"), '#!/bin/sh\n"$1" -c "" && ./run.sh "$(cat "${2#*=}")" "$(cat "$3")"\n')
    command = ["./driver.sh", ".venv/bin/python", "--data=data/my input.txt", "../beside.txt"]
    errors = cli(*options(None), "--save", "x", "--", *command).stderr
    notes = [
        "The script driver.sh is in neither commit, so it is copied from your checkout.",
        "The environment .venv comes from your checkout, with its packages.",
        "data/my input.txt is taken for data, and comes from your checkout.",
    ]
    assert errors.splitlines() == [
        *("Checking out HEAD~1", "Checking out HEAD"),
        *(f"warning: {note}" for note in notes),
        *("[1/1] HEAD~1", "[1/1] HEAD", "Saved as experiment x."),
    ]
    assert json.loads(cli("export", "x").stdout)["notes"] == notes
    assert (tmp_path / "seen").read_text() == "old input beside\nnew input beside\n"
    assert Path("data/my input.txt").read_text() == "input"


@pytest.fixture
def site_packages(project, tmp_path, monkeypatch):
    """Of an environment on the PATH, with a console script that imports the project."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    program(tmp_path / "env/bin/train", f"#!{tmp_path}/env/bin/python\nfrom mine import *\n")
    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"), prepend=":")
    return next(tmp_path.glob("env/lib/*/site-packages"))


def test_an_editable_install_gives_way_to_the_worktree(cli, project, site_packages):
    (site_packages / "mine.pth").write_text(f"{project}/python\n")
    assert refusal(cli, "python", "-I", "-c", "import mine") == (
        f"Python would import `mine` from {project}/python/mine, not from HEAD~1; "
        "keep $PYTHONPATH in the command, and do not pass -I or -E to Python"
    )
    Path("python/fast.so").touch()
    assert refusal(cli, "python", "-c", "import fast").startswith("python/fast.so, which Python imports as `fast`, is")
    assert seen(cli, "train") == ["old", "new"]


def test_an_install_that_comes_before_pythonpath_is_refused(cli, project, site_packages):
    finder = f"""import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, ["{project}/python"]) if name == "mine" else None
sys.meta_path.insert(0, Finder)
"""
    (site_packages / "redirect.py").write_text(finder)
    (site_packages / "mine.pth").write_text("import redirect\n")
    program(site_packages / "mine-1.dist-info/METADATA", "Name: mine\n")
    program(site_packages / "mine-1.dist-info/direct_url.json", json.dumps({"url": project.as_uri()}))
    assert refusal(cli, "train").startswith(f"Python would import `mine` from {project}/python/mine, not from HEAD~1;")


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_submodules_are_at_each_commits_revision(cli, project, tmp_path):
    def add_submodule(parent, name):
        git("-C", parent, "-c", "protocol.file.allow=always", "submodule", "add", "-q", tmp_path / name, name)

    for name in ("inner", "outer"):
        git("init", "-q", tmp_path / name)
    git("-C", tmp_path / "inner", "commit", "-qm", "m", "--allow-empty")
    add_submodule(tmp_path / "outer", "inner")
    git("-C", tmp_path / "outer", "commit", "-qm", "m")
    add_submodule(project, "outer")
    git("-c", "protocol.file.allow=always", "submodule", "update", "-q", "--init", "--recursive")
    for version in ("old", "new"):
        program(Path("outer/inner/run.sh"), script(version))
        for repository in ("outer/inner", "outer", "."):
            git("-C", repository, "add", ".")
            git("-C", repository, "commit", "-qm", "m")
    program(Path("outer/inner/run.sh"), script("checkout"))
    for name in ("inner", "outer"):
        shutil.rmtree(tmp_path / name)
    before = files_under(project)
    assert seen(cli, "outer/inner/run.sh") == ["old", "new"]
    assert files_under(project) == before

    (tmp_path / "seen").unlink()
    git("update-index", "--cacheinfo", f"160000,{'1' * 40},outer")
    git("commit", "-qm", "m")
    assert refusal(cli, "true") == (
        f"HEAD needs commit {'1' * 12} of the submodule outer, which your clone lacks; "
        f"run `git -C outer fetch origin {'1' * 40}`"
    )
    shutil.rmtree("outer")
    shutil.rmtree(".git/modules")
    assert refusal(cli, "outer/inner/run.sh") == (
        "outer/inner/run.sh is in the submodule outer, of which you have no clone; "
        "run `git submodule update --init --recursive outer`"
    )


def test_the_worktrees_of_a_killed_kperf_are_removed_and_those_of_a_running_one_are_not(cli, project, tmp_path):
    process = cli.process(*options(None), "--", "sh", "-c", f"touch {tmp_path}/began; sleep 60")
    while not (tmp_path / "began").exists():
        assert process.poll() is None
        time.sleep(0.05)
    cli(*options(None), "--", "true")
    assert len(git("worktree", "list").splitlines()) == 3
    for victim in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
        victim.kill()
    process.communicate()
    cli(*options(None), "--", "true")
    assert (len(git("worktree", "list").splitlines()), list((tmp_path / "tmp").iterdir())) == (1, [])
