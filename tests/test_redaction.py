"""Secrets are found in every spelling, and ordinary arguments are left alone."""

import json
import random
import shlex
import string

import pytest

from kperf.redaction import redact, redact_column, redact_setting, secret_values
from kperf.runner.output import LineRedactor

RANDOM = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"

# Each § stands for a secret.
SPELLINGS = [
    "WANDB_API_KEY=§ python train.py",
    "export HF_TOKEN=§; python train.py",
    "AWS_SECRET_ACCESS_KEY=§ PGPASSWORD=§ MYSQL_PWD=§ COMET_KEY=§ run",
    "HF_TOKEN_READ=§ API_KEY_2=§ run",
    "run --token § --lr 3",
    "run --api-key=§ --hub_token § --accessToken §",
    "run --token \\\n  § --lr 3",
    "run +db.main.password=§ logger.wandb.api_key=§",
    "run --password '§ §' --secret \"§ §\" TOKEN='§ §'",
    "env 'DB_PASSWORD=§ &;§' run",
    "sh -c 'TOKEN=§ python train.py'",
    "sh -c 'TOKEN='\"'\"'§ §'\"'\"' python train.py'",
    'sh -c "TOKEN=\\"§ §\\" python train.py"',
    "srun --export=A=1,HF_TOKEN=§,B=2",
    "postgresql://user:§@host/db redis://:§@host",
    "postgresql://user:§@/§@host/db",
    "https://host/data?token=§&page=2",
    "curl -H 'Authorization: Bearer §' -H \"X-Api-Key: §\" -u me:§ https://host",
    "['train.py', '--token', '§', '--lr', '3']",
    "Namespace(api_key='§', lr=3) {'hub_token': '§'}",
    'api_key = "§"',
    "docker login -u me -p § nvcr.io && docker run -p 8000:8000 image",
    "helm registry login host \\\n  -u me \\\n  -p '§ §'",
    "podman login -p=§ host; twine upload -u me -p § dist/*; mongosh -p §",
    "sshpass -p § ssh -p 2222 host; sshpass -p§ scp a host:",
    "mysql -u root -p§ results | redis-cli -p 6379 -a § ping",
    "['docker', 'login', '-u', 'me', '-p', '§', 'nvcr.io']",
    '{"env": {"HF_TOKEN": "§"},\n "argv": ["--token", "§"], "line": "TOKEN=\\"§ §\\" run"}',
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_is_masked_and_the_rest_stays(spelling):
    expected = spelling.replace("§ §", "§").replace("§ &;§", "§").replace("§@/§", "§").replace("§", "***")
    assert redact(spelling.replace("§", "s3cret")) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize("prefix", ["hf_", "ghp_", "github_pat_", "glpat-", "sk-", "sk-ant-api03-", "xoxb-", "nvapi-"])
def test_a_well_known_token_needs_no_name(prefix):
    assert redact(f"login({prefix}{RANDOM})") == "login(***)"


@pytest.mark.parametrize("line", ["https://§@github.com/a/b", "wandb login §", "run --key §", "https://h/f?sig=§&v=2"])
def test_a_random_value_is_a_secret_where_a_word_would_not_be(line):
    assert redact(line.replace("§", RANDOM)) == line.replace("§", "***")


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 128 tokens=4096 --tokenizer gpt2 --key-dim 64 --num_key_value_heads 8",
        "pad_token=<pad> --eos-token END model.bos_token=start pad_token_id=0 --placeholder_token cat",
        "TOKENIZERS_PARALLELISM=false PWD=/home/me --use_auth_token True --use-auth-token --lr 3",
        "attention query=8x64 key=8x64 value=8x64 token=4096 key=bf16 --sort-key loss TEXT_KEY=body",
        "per_token_group_quant_fp8 void topk_softmax<key=float>(int*) hf_rms_norm_kernel sk-learn-random-forest-baseline",
        "time per token: 3.2 ms; unexpected token: foo; the token is old; 12 ms/token = 83 tokens/s",
        "--forward-pass fused two_pass=on --token-file /run/token cache_key=0123456789abcdef0123",
        'HF_TOKEN=$HF_TOKEN run --token "${TOKEN}" --password=$(cat file)',
        "git@github.com:a/b.git ssh://git@host/a http://host:8080/model@main postgresql://me@host/db",
        "llama-bench -p 512 -n 128; mkdir -p out; srun -p gpu; ssh login -p 2222; mysql -u root -p results",
        "docker login -p $NGC_KEY; docker login --password-stdin; sshpass -e ssh -p 2222 host",
        "['mysql', '-p', 'results']",
        '{"arms": {"token": "python a.py", "key": "b"}, "tokens": "4096"}',
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert redact(text) == text


def test_a_secret_that_a_record_names_is_removed_from_its_other_texts():
    record = {"arms": {"a": "run --token s3cret-value"}, "failures": ["401 for s3cret-value"]}
    assert json.loads(redact(json.dumps(record))) == {"arms": {"a": "run --token ***"}, "failures": ["401 for ***"]}


def test_the_values_of_a_command_and_its_environment():
    command = ["sh", "-c", "A_TOKEN='first one' run --max-tokens 4096", "--password", "it's second"]
    environment = {"HF_TOKEN": "third", "DB": "postgresql://u:fourth@h/db", "HOME": "/home/me", "PWD": "/home/me"}
    assert secret_values(command, environment) == {"first one", "it's second", "third", "fourth"}


@pytest.mark.parametrize("program", [["docker", "login", "-p"], ["sshpass", "-p"], ["redis-cli", "-a"]])
def test_a_login_takes_its_password_from_a_one_letter_flag(program):
    command = [*program, "it's mine", "host"]
    assert secret_values(command) == {"it's mine"}
    assert json.loads(redact(json.dumps({"argv": command}))) == {"argv": [*program, "***", "host"]}
    assert redact_setting("argv", command) == [*program, "***", "host"]


@pytest.mark.parametrize(
    "record",
    [
        {"setup": "docker login nvcr.io", "run": "llama-bench -p 512"},
        {"setup": ["docker", "login", "nvcr.io"], "run": ["llama-bench", "-p", "512"]},
        {"setup": ["docker login nvcr.io", "llama-bench -p 512"]},
    ],
)
def test_a_login_does_not_claim_the_flag_of_the_next_command(record):
    assert json.loads(redact(json.dumps(record))) == record
    assert redact_setting("", record) == record


def test_brackets_inside_strings_are_no_argv():
    text = json.dumps(["login [", ",", "]"], indent=1)
    assert redact(text) == text


def test_a_column_keeps_its_other_cells():
    assert redact_column([None, 3, "TOKEN=abc", b"x", "gemm"]) == [None, 3, "TOKEN=***", b"x", "gemm"]


def test_any_password_is_masked_in_a_quoted_command():
    generator = random.Random(0)
    for _ in range(500):
        secret = "Q" + "".join(generator.choices(string.punctuation + " xyz", k=6)) + "Z"
        for words in (["--password", secret], [f"--password={secret}"], [f"DB_PASSWORD={secret}"]):
            redacted = shlex.split(redact(shlex.join(["run", *words, "--lr", "3"])))
            assert redacted == ["run", *(word.replace(secret, "***") for word in words), "--lr", "3"], secret


def test_a_stream_is_redacted_wherever_it_is_cut():
    text = "step 1\rgot s3cret-value\n+ run --token other --lr 3\nend s3cret-value"
    for cut in range(len(text)):
        redactor = LineRedactor({"s3cret-value", "other"})
        shown = redactor.feed(text[:cut]) + redactor.pause() + redactor.feed(text[cut:]) + redactor.finish()
        assert shown == "step 1\rgot ***\n+ run --token *** --lr 3\nend ***", cut
