"""The `env.NAME` keys, which set environment variables in the ranks.

A secret is swapped for a placeholder as soon as it is read, and kept only in this process's
memory. Whatever is stored or printed from then on holds the placeholder.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bench_specs import InputError

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "BENCH_RANKS"),
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTHORIZATION|COOKIE|WEBHOOK|CONNECTION_STRING"
    r"|(TOKEN|(?<!MAX_)TOKENS|KEYS?|AUTH|PWD)(?![A-Z])"
    r"|(?<![A-Z])(PASS|PAT|DSN|JWT|CREDS?|BEARER)(?![A-Z])",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"://[^/\s@]+@")
_PLACEHOLDER = re.compile(r"<hidden( \d+)?>")
_PLAIN_PLACEHOLDER = "<hidden>"
_SHORTEST_MASKED = 8

_secrets: dict[str, dict[str, str | None]] = {}
"""By variable and placeholder. None for a placeholder that came from a stored workload."""


def checked_env(given: Any) -> dict[str, str]:
    """The `env` table as text, with its secrets hidden."""
    if not isinstance(given, dict):
        raise InputError("environment variables are set one by one, as env.NAME=VALUE.")
    return {name: checked_value(name, value) for name, value in given.items() if value is not None}


def checked_value(name: str, value: Any, swept: bool = False) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"env.{name}: a variable's name has only letters, digits and _.")
    if name in THREAD_VARIABLES:
        raise InputError(f"env.{name} is set by bench, from --threads; give that instead.")
    if name in _LAUNCHER_VARIABLES:
        raise InputError(f"env.{name} is set by the launcher, and cannot be given.")
    # A file's parser has already lost whether it was `true` or `on`, and `1.10` or `1.1`.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"env.{name} is a {type(value).__name__}, not text; put it in quotes.")
    text = str(value)
    if "\0" in text:
        raise InputError(f"env.{name} holds a NUL character, which no variable can.")
    if _PLACEHOLDER.fullmatch(text):
        _secrets.setdefault(name, {}).setdefault(text, None)
    elif _SECRET_NAME.search(name) or _LOGIN_IN_URL.search(text):
        return _hide(name, text, swept)
    return text


def _hide(name: str, secret: str, swept: bool) -> str:
    known = _secrets.setdefault(name, {})
    for placeholder, value in known.items():
        if value == secret:
            return placeholder
    number = 1
    placeholder = "<hidden 1>" if swept else _PLAIN_PLACEHOLDER
    while placeholder in known:
        number += 1
        placeholder = f"<hidden {number}>"
    known[placeholder] = secret
    return placeholder


def revealed(env: Mapping[str, str]) -> dict[str, str]:
    """The true values, for a process's environment alone."""
    return {name: _reveal(name, value) for name, value in env.items()}


def _reveal(name: str, value: str) -> str:
    if not _PLACEHOLDER.fullmatch(value):
        return value
    secret = _secrets.get(name, {}).get(value)
    if secret is None and value == _PLAIN_PLACEHOLDER:
        secret = _secrets.setdefault(name, {})[value] = os.environ.get(name)
    if secret is None:
        remedy = f"export {name}, or give it" if value == _PLAIN_PLACEHOLDER else "give it"
        raise InputError(f"env.{name} is a secret, and was not stored; {remedy} again.")
    return secret


def learn_secrets(env: Mapping[str, str]) -> None:
    """In a process that `bench` started, whose own environment holds the true values."""
    for name, value in env.items():
        if _PLACEHOLDER.fullmatch(value):
            _secrets.setdefault(name, {})[value] = os.environ.get(name)


def masked(text: str) -> str:
    """A message, less any secret that it quotes."""
    for secret, placeholder in _maskable().items():
        text = text.replace(secret, placeholder)
    return text


def mask_files(paths: Collection[Path]) -> None:
    """For the logs of ranks that have ended, in which a trainer may have printed a secret."""
    if not (maskable := _maskable()):
        return
    for path in paths:
        content = original = path.read_bytes()
        for secret, placeholder in maskable.items():
            content = content.replace(os.fsencode(secret), placeholder.encode())
        if content != original:
            path.write_bytes(content)


def _maskable() -> dict[str, str]:
    """Each secret's placeholder. A short value is left out, as it could be any word or number."""
    forms = {
        form: placeholder
        for known in _secrets.values()
        for placeholder, secret in known.items()
        for form in _printed_forms(secret or "")
        if len(form) >= _SHORTEST_MASKED
    }
    # The longest comes first, so that none is cut up by a secret that it contains.
    return {form: forms[form] for form in sorted(forms, key=len, reverse=True)}


def _printed_forms(secret: str) -> set[str]:
    """As it is, and as Python quotes it: as text, as bytes and in JSON."""
    text = secret.strip()
    return {text, repr(text)[1:-1], repr(os.fsencode(text))[2:-1], json.dumps(text)[1:-1]}
