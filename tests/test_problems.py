"""`kperf bench` on problems and their solutions, for real on CPU PyTorch."""

import json
from pathlib import Path

import pytest

from tests.support import write

PROBLEM = """
import time
import torch
from torch import nn

rows, width = 4, 2 * 8

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)

    def forward(self, x):
        assert torch.get_float32_matmul_precision() == "highest"
        time.sleep(0.004)
        return self.linear(x).relu()

def get_inputs():
    return [torch.randn(rows, width)]

def get_init_inputs():
    return [width]
"""
SOLUTION = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.Tensor(width, width))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, x):
        return (x @ self.weight.T).relu()
"""


@pytest.fixture(autouse=True)
def _own_build_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(Path(name), text if isinstance(text, str) else json.dumps(text))


def test_each_solution_gets_the_references_weights_and_its_own_flags(cli):
    flags = "torch.set_float32_matmul_precision('high')\n"
    files({"1_Linear.py": PROBLEM, "right.py": flags + SOLUTION, "wrong.py": SOLUTION.replace(".relu()", "")})
    result = cli("bench", "1_Linear.py", "--solution", "right.py", "--solution", "wrong.py", "--format", "json", code=1)
    assert [(row["subject"], row["shape"], row["correct"]) for row in json.loads(result.stdout)] == [
        ("right", "rows=4 width=16", True),
        ("wrong", "rows=4 width=16", False),
    ]
