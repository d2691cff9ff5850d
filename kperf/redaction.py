"""Finds tokens and passwords in command lines, logs and records, and replaces them with `***`.

A secret is recognised by the name that it is given, by its place in a URL, a header or a login, or by its own shape.
Names are judged by their last words, so `--hf-token` is a secret and `--max-tokens` and `pad_token` are not.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
Span = tuple[int, int]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORD_ENDINGS = ("password", "passwd", "passphrase", "secret", "apikey", "credential", "credentials")
# Before `token`, these words mean a token of a vocabulary or a sequence.
_MODEL_TOKENS = _words(
    "pad padding eos bos eot eod eom unk sep cls mask start end stop begin special per max min num n next first last "
    "new image img video audio vision placeholder modifier initializer class think thinking prefix suffix middle "
    "blank delimiter draft target input output prompt single one multi each by to of top step tik"
)
# Before `key`, the first of these sets means a credential, and the second a lookup key.
_SECRET_KEYS = _words(
    "api access secret private license account auth app client encryption signing master subscription wandb"
)
_LOOKUP_KEYS = _words(
    "cache sort primary partition public hash group index data dataset text input output label target prompt metric "
    "column config model state json image feature query tuning dispatch"
)
# Before `pass` or `pwd`, these words mean a login, unlike `forward_pass`.
_LOGINS = _words("db pg mysql redis mongo smtp ftp ssh proxy user admin root registry docker auth")
# What may follow the telling word of a name, as in `HF_TOKEN_READ` or `API_KEY_2`.
_QUALIFIER = r"(?i:[_-]?\d{1,2}|[_-](?:read|write|prod|dev|base))"

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NOT_A_VALUE = re.compile(r"\*+|(?i:true|false|none|null)|\$[A-Z_][A-Z0-9_]*|\$[({].*", re.S)
_MODEL_VALUE = re.compile(r"-?\d{1,7}(\.\d+)?(e-?\d+)?[a-zA-Zµ%/]{0,4}|\d+(x\d+)+|[<\[(].*|(?i:yes|no|on|off)", re.S)
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=%.:-]{16,}")

_TELLING_WORD = r"(?i:token|key|secret|pass(?:word|wd|phrase)?|pwd|credentials?|auth|pat|sig|signature)"
# `NAME=value`, `NAME: value`, `--name value`, and the last as a program prints its argv.
_SEPARATOR = r"""=(?!=)| = |["']?:[ \t]+|["']:|["'], ?(?=["'])|[ \t]+(?:\\\n\s*)?"""
_NAMED = re.compile(rf"(?<![\w.-])(?P<name>[\w.-]{{0,80}}?{_TELLING_WORD}){_QUALIFIER}?(?P<separator>{_SEPARATOR})")
_NESTED_QUOTE = "'\"'\"'"  # how `shlex.join` writes a single quote inside single quotes
_QUOTED_VALUES = (
    re.compile(rf"{_NESTED_QUOTE}(.*?){_NESTED_QUOTE}"),
    re.compile(r'\\"(.*?)\\"'),
    re.compile(rf"\$?'((?:{_NESTED_QUOTE}|'\\''|[^'\n])*)'"),
    re.compile(r'"((?:\\.|[^"\\\n])*)"'),
)
# It ends where the shell would end it, or at the next setting of a list. The bound keeps odd output from being slow.
_BARE_VALUE = re.compile(
    r"""["']?((?:[^\s"'`;&|\\,)\]}]{1,8192}+|\\[^"\n]|(?!,[\w.-]+=|[,)\]}]+(?:\s|$))[,)\]}]){1,16}+)"""
)
_SCRIPT_FLAG = re.compile(r"""-[a-z]*c["']?,? ["']$""")

# A one-letter flag means a password only to certain programs: `llama-bench -p 512` gives a prompt's length.
_SAME_COMMAND = r"(?:[^\n;|&]|(?<=\\)\n){0,500}?"
_NEXT_WORD = r"""(?:["'],[ ]?(?=["'])|[ \t]+)"""  # in a shell line, or in an argv as a program prints it
_PASSWORD_FLAG = re.compile(
    rf"""\b(?:
        (?:(?:docker|podman|buildah|skopeo|nerdctl|oras|registry|az|oc){_NEXT_WORD}["']?login|twine|mongosh)
            \b{_SAME_COMMAND}[\s"']-p(?:=|{_NEXT_WORD})?
        | sshpass{_NEXT_WORD}["']?-p{_NEXT_WORD}?  # a later -p is ssh's port
        | (?:mysql|mysqldump|mariadb)\b{_SAME_COMMAND}[\s"']-p(?!["']?[\s,])  # with a space, it prompts
        | redis-cli\b{_SAME_COMMAND}[\s"']-a{_NEXT_WORD}
    )""",
    re.VERBOSE,
)

_SHAPES = (
    r"hf_[A-Za-z0-9]{20,}",
    r"gh[pousr]_[A-Za-z0-9]{20,}",
    r"github_pat_\w{20,}",
    r"glpat-[\w-]{20,}",
    r"sk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}",
    r"xox[abeprs]-[\w-]{10,}",
    r"nvapi-[\w-]{20,}",
    r"wandb_v1_\w{20,}",
    r"pypi-Ag[\w-]{20,}",
    r"A[KS]IA[A-Z0-9]{16}\b",
    r"AIza[\w-]{35}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+",
)
# In each of these, the first group is the secret.
_PLACES = (
    re.compile(rf"(?<![\w-])({'|'.join(_SHAPES)})"),
    re.compile(r"""://[^\s:/@"']*:(?!\d+/)((?:(?!://)[^\s"])+)@"""),  # a password may hold a slash or an @
    re.compile(r"https?://([\w.~%-]{16,})(?::[\w-]*)?@"),  # a token in place of the user
    re.compile(r"""(?i)authorization["']?[:=] ?["']?(?:(?:bearer|basic|token|apikey) +)?+([^\s"'\\]+)"""),
    re.compile(r"\bBearer +([\w.~+/=-]{16,})"),
    re.compile(r"""\bcurl\b[^\n;|&]{0,500}? (?:-u ?|--user[ =])["']?[^\s:"']*:([^\s"']+)"""),
    re.compile(r"""\bwandb login (?:--[\w-]+ )*["']?([\w-]{16,})"""),
)
# Lowercase text with none of these holds no secret. Each begins with a literal, which `re` finds at memory speed.
_HINTS = tuple(
    re.compile(hint)
    for hint in (
        rf"""token{_QUALIFIER}?[=:"' \t](?! ?\d{{1,7}}(?:\.\d+)?\s)""",
        rf"""key{_QUALIFIER}?[=:"' \t]""",
        r"""pa(?:ss(?:w|ph|[=:"' \t])|t[-_=:"' ])""",
        r"""s(?:ecret|k-|ig(?:nature)?[=:"' ]|ia[a-z0-9]{16})""",
        r"""a(?:uth|iza|kia)""",
        r"@",
        r"_(?:(?<=hf_)|(?<=gh[pousr]_)|(?<=wandb_))",
        *("credential", "bearer ", "curl ", "login", "xox", "nvapi-", "pypi-ag", r"\.eyj", "pwd"),
        *("twine", "m(?:ongosh|ysql|ariadb)", "redis-cli"),
    )
)
_LITERAL = r'"(?:[^"\\]++|\\.)*+"'
_JSON_STRING = re.compile(_LITERAL)
# The first branch skips other strings, so that a bracket inside one starts no list.
_JSON_STRING_LIST = re.compile(rf"{_LITERAL}|(\[\s*{_LITERAL}(?:\s*,\s*{_LITERAL})++\s*\])")
_JUDGED_LENGTH = 256  # characters of a value that decide whether it is a secret
_SHORTEST_VALUE = 4  # a shorter one would match all over a log
_DISTINCT_VALUE = 8  # from this length on, a match is no coincidence even inside a word


def redact(text: str, values: Collection[str] = ()) -> str:
    """Returns the text without its secrets, and without the known `values`. JSON stays valid, with its layout."""
    if not _may_hold_secret(text, values):
        return text
    if _is_json(text):
        return _redact_json(text, values)
    return masked(text, spans(text, values))


def redact_setting(name: str, value: Any) -> Any:
    """Returns a value that is stored apart from its name, as in a TOML table, without its secrets."""
    if isinstance(value, dict):
        return {key: redact_setting(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        names = [name, *(item if isinstance(item, str) and item.startswith("-") else name for item in value)]
        items = [redact_setting(flag, item) for flag, item in zip(names, value, strict=False)]
        has_text = any(isinstance(item, str) for item in value)  # a long list of timings is no command
        if has_text and (passwords := _login_passwords(value)):
            return [redact(item, passwords) if isinstance(item, str) else item for item in items]
        return items
    if not isinstance(value, str):
        return value
    return MASK if _is_secret_setting(name, value) else redact(value)


def redact_column(cells: Sequence[Any], values: Collection[str] = ()) -> Sequence[Any]:
    """Returns a column of a query's result without secrets. One with none costs a single scan of its distinct texts."""
    texts = set(filter(str.__instancecheck__, cells))  # a comprehension is far slower on a long result
    if not _may_hold_secret("\n".join(texts), values):
        return cells
    redacted = {text: redact(text, values) for text in texts}
    return [redacted[cell] if isinstance(cell, str) else cell for cell in cells]


def distinct_values(text: str) -> set[str]:
    """Returns the text's secrets that are long enough to be recognised anywhere else."""
    return {text[start:end] for start, end in spans(text) if end - start >= _DISTINCT_VALUE}


def secret_values(command: Sequence[str], environment: Mapping[str, str] = {}) -> set[str]:
    """Returns the secrets that a program is given, so that they can be found where it prints them with no name."""
    found = {value for name, value in environment.items() if _is_secret_setting(name, value)}
    for text in (shlex.join(command), *command, *environment.values()):
        found |= _unquoted_values(text, spans(text))
    return {line for value in found for line in value.splitlines() if len(line.strip()) >= _SHORTEST_VALUE}


def spans(text: str, values: Collection[str] = ()) -> list[Span]:
    """Returns where the secrets and the known `values` are. The spans may overlap."""
    found = [span for value in values for span in _occurrences(text, value)]
    for start, end in _suspect_lines(text):
        found += _named_spans(text, start, end)
        found += _password_flag_spans(text, start, end)
        for pattern in _PLACES:
            matches = pattern.finditer(text, start, end)
            found += (match.span(1) for match in matches if not _NOT_A_VALUE.fullmatch(match[1]))
    return found


def masked(text: str, secret_spans: Iterable[Span], start: int = 0) -> str:
    """Returns the text from `start` on, with one mask for each run of overlapping spans."""
    parts: list[str] = []
    position = start
    for span_start, span_end in sorted(secret_spans):
        if span_end <= position:
            continue
        if span_start > position or not parts:
            parts += [text[position:span_start], MASK]
        position = span_end
    return "".join(parts) + text[position:]


def _may_hold_secret(text: str, values: Collection[str]) -> bool:
    """Returns False for most text without a secret, and far faster than a full search."""
    lowered = text.lower()
    return any(hint.search(lowered) for hint in _HINTS) or any(value in text for value in values)


def _suspect_lines(text: str) -> list[Span]:
    lowered = text.lower()
    if len(lowered) != len(text):  # a few letters grow, which would shift the positions
        return [(0, len(text))]
    lines = set()
    for hint in _HINTS:
        end = 0
        while match := hint.search(lowered, end):
            start = text.rfind("\n", 0, match.start()) + 1
            end = text.find("\n", match.start()) + 1 or len(text)
            while end < len(text) and text.endswith("\\\n", 0, end):  # a shell line that is continued
                end = text.find("\n", end) + 1 or len(text)
            lines.add((start, end))
    return list(lines)


def _occurrences(text: str, value: str) -> Iterator[Span]:
    start = text.find(value)
    while start >= 0:
        end = start + len(value)
        is_in_word = text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()
        if len(value) >= _DISTINCT_VALUE or not is_in_word:
            yield start, end
        start = text.find(value, end)


def _named_spans(text: str, start: int, end: int) -> Iterator[Span]:
    position = start
    while match := _NAMED.search(text, position, end):
        position = match.end()
        name = match["name"]
        separator = match["separator"].strip(" \t\\\n")
        if not (span := _value_span(text, match)):
            continue
        value = text[span[0] : min(span[1], span[0] + _JUDGED_LENGTH)]
        if separator in ("", "',", '",'):
            is_given = name.startswith("-") and not value.startswith(("-", ">", "<"))
        elif separator == ":":  # in prose, such as `unexpected token: x`, the name is a plain word
            is_given = not name.isalpha() or name.lower() == "password" or bool(_RANDOM_VALUE.fullmatch(value))
        else:
            is_given = True
        if is_given and _is_secret(name, value):
            position = span[1]
            yield span


def _password_flag_spans(text: str, start: int, end: int) -> Iterator[Span]:
    for flag in _PASSWORD_FLAG.finditer(text, start, end):
        span = _word_span(text, flag.end())
        if span and span[0] < span[1] and not _NOT_A_VALUE.fullmatch(text, *span):
            yield span


def _login_passwords(argv: Sequence[Any]) -> set[str]:
    """Returns what only the whole command shows to be a password, since the program and its flag are separate words."""
    if not argv or " " in str(argv[0]):  # a list of whole commands
        return set()
    line = shlex.join(map(str, argv))
    return _unquoted_values(line, _password_flag_spans(line, 0, len(line)))


def _unquoted_values(line: str, secret_spans: Iterable[Span]) -> set[str]:
    """Returns the secrets of a shell line as the program receives them."""
    return {line[start:end].replace(_NESTED_QUOTE, "'") for start, end in secret_spans}


def _value_span(text: str, match: re.Match[str]) -> Span | None:
    """Returns where the value after a name is, inside its quotes."""
    before = text[max(match.start() - 12, 0) : match.start()]
    # In 'NAME=a b' the value runs to the closing quote, unless the quotes hold the script of `sh -c`.
    if match["separator"] == "=" and not _SCRIPT_FLAG.search(before) and not before.endswith(_NESTED_QUOTE):
        for pattern in _QUOTED_VALUES:
            word = pattern.match(text, match.start() - 1) if before.endswith(("'", '"')) else None
            if word and word.end(1) > match.end():
                return match.end(), word.end(1)
    return _word_span(text, match.end())


def _word_span(text: str, start: int) -> Span | None:
    for pattern in (*_QUOTED_VALUES, _BARE_VALUE):
        if value := pattern.match(text, start):
            return value.span(1)
    return None


def _is_secret_setting(name: str, value: str) -> bool:
    """An arm or a workload may be called `token` or `secret`, so such a name does not make a sentence a secret."""
    if name.startswith("-") and value.startswith("-"):  # a switch, and the next flag
        return False
    if name.lower() == "authorization":
        return bool(value)
    if name.isalpha() and name.islower() and name != "password" and " " in value:
        return False
    return _is_secret(re.sub(rf"{_QUALIFIER}$", "", name), value)


def _is_secret(name: str, value: str) -> bool:
    words = [word.lower() for word in _NAME_WORD.findall(name)]
    if not words or not name[-1].isalpha() or not value.strip() or _NOT_A_VALUE.fullmatch(value):
        return False
    last = words[-1]
    previous = words[-2] if len(words) > 1 else ""
    if previous in ("no", "ask"):  # switches, such as --no-password
        return False
    if last.endswith(_PASSWORD_ENDINGS) or (last in ("pass", "pwd") and previous in _LOGINS):
        return True
    if last == "key" and previous in _SECRET_KEYS:
        return True
    if _MODEL_VALUE.fullmatch(value):
        return False
    if last.endswith("token"):
        return previous not in _MODEL_TOKENS and last.removesuffix("token") not in _MODEL_TOKENS
    if last not in ("key", "auth", "pat", "sig", "signature") or previous in _LOOKUP_KEYS:
        return False
    is_variable = last in ("key", "auth", "pat") and name.isupper() and bool(previous)
    return is_variable or bool(_RANDOM_VALUE.fullmatch(value))


def _is_json(text: str) -> bool:
    document = text.lstrip("\ufeff \t\r\n")
    if not document.startswith(("{", "[")):
        return False
    try:
        json.loads(document)
    except (ValueError, RecursionError):
        return False
    return True


def _redact_json(text: str, values: Collection[str]) -> str:
    """Redacts each string by itself. A secret that one string names is also removed from the others."""
    literals = list(_JSON_STRING.finditer(text))
    strings: list[str] = [json.loads(literal[0]) if "\\" in literal[0] else literal[0][1:-1] for literal in literals]
    values = set(values)
    for argv in filter(None, _JSON_STRING_LIST.findall(text)):
        values |= _login_passwords(json.loads(argv))
    by_string = {string: spans(string, values) for string in set(strings)}
    found = [by_string[string] for string in strings]
    for index in range(1, len(strings)):
        name = strings[index - 1]
        between = text[literals[index - 1].end() : literals[index].start()].strip()
        is_argument = between == "," and name.startswith("-")
        if (between == ":" or is_argument) and _is_secret_setting(name, strings[index]):
            found[index] = [(0, len(strings[index]))]
    named = {string[start:end] for string, own in zip(strings, found, strict=True) for start, end in own}
    distinct = [value for value in named if len(value) >= _DISTINCT_VALUE]
    parts = []
    position = 0
    for literal, string, own in zip(literals, strings, found, strict=True):
        repeats = [span for value in distinct for span in _occurrences(string, value)]
        if own or repeats:
            redacted = masked(string, [*own, *repeats])
            parts += [text[position : literal.start()], json.dumps(redacted, ensure_ascii=literal[0].isascii())]
            position = literal.end()
    return "".join(parts) + text[position:]
