"""Decides which values are credentials, and keeps them out of what is printed and stored."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

HIDDEN = "***"
MIN_SECRET_LENGTH = 6  # in free text; hiding a value such as `1` or `true` everywhere would ruin it

# These are matched against a name's words, in lower case and with a space between them.
_PASSWORD_NAME = re.compile(r"(passw(or)?d|passphrase|\bpwd)$")
_CREDENTIAL_NAME = re.compile(
    r"secret(?!ar)|passw|passphrase|credential|\b(pwd|auth|authorization)\b|^(token|pass)$|\b(db|user|admin) pass\b"
    r"|\b(api|access|auth|bearer|refresh|session|private|license|hf|hub|github|gitlab|wandb|openai) ?(key|token)\b"
)
_ORDINARY_NAME = re.compile(
    r"\b(pad|padding|bos|eos|sos|unk|sep|cls|class|mask|blank|start|end|stop|first|last|next|special|image|pool|pooling"
    r"|per|prefix|prompt|register) token\b"
    r"|\b(sort|group|label|target|input|output|image|text|data|feature|metric|loss|split|state|index|cache) key$"
    r"|\b(forward|backward|first|second|last|one|two|single|double|multi|low|high|band|full|compiler) pass\b"
)
_PLAIN_WORDS = re.compile(r"[a-z]{1,12}([_./][a-z]{1,12})*")
_TOKENIZER_SYMBOL = re.compile(r"<[^<>]{1,20}>|\[\w{1,12}\]")
_GENERATED = re.compile(  # a long random string, or a UUID
    r"(?=(?:[A-Za-z]*\d){3})(?=\d*[A-Za-z])[A-Za-z\d]{20,}|[\dA-Fa-f]{8}(-[\dA-Fa-f]{4}){3}-[\dA-Fa-f]{12}"
)
_ISSUED = re.compile(r"(hf_|gh[pousr]_|sk-(\w+-)*)[A-Za-z\d]{30,}")

_URI_PASSWORD = re.compile(r"(://[^/:\s]*:)(?!\d+(?:[/?\s]|$))(?:\S*|[^@\n]*)@")
_URI_TOKEN = re.compile(r"(https?://)[^/:@\s]+@")
_QUERY_SECRET = re.compile(r"((?:[?&;]|%3B)[\w-]*?(?:secret|passw|pwd|token|key|sig)[\w-]*(?:=|%3D))[^&;\s]+", re.I)
_PLACEHOLDER = re.compile(r'"\*\*\* \([0-9a-f]{1,6}\)"|://[^/"]*\*\*\*@')  # in JSON: with a mark, or in a URI

# The rule of the first releases. Their trial keys and search points depend on it, so it never changes.
_FIRST_SECRET_NAME = re.compile(
    r"secret|passw|credential|apikey|(^|[_.-])(token|pass|pwd|auth|authorization)($|[_.-])|[_.-]key($|_id$)",
    re.IGNORECASE,
)
_FIRST_TOKENIZER_WORDS = re.compile(r"(pad|bos|eos|unk|sep|cls|mask)_token")


def without_passwords(text: str) -> str:
    """Returns `text` with the passwords and tokens in its URIs hidden."""
    text = _URI_TOKEN.sub(rf"\1{HIDDEN}@", _URI_PASSWORD.sub(rf"\1{HIDDEN}@", text))
    return _QUERY_SECRET.sub(rf"\1{HIDDEN}", text)


def redacted(value: Any, name: str = "") -> Any:
    """Returns a copy of nested settings that hides passwords in URIs, and text under a name such as `HF_TOKEN`."""
    return _replace_secrets(value, name, lambda secret, shown: shown)


def redacted_apart(value: Any, name: str = "") -> Any:
    """Returns what `redacted` does, with a mark after each hidden value that tells it from other values."""
    return _replace_secrets(value, name, lambda secret, shown: f"{shown} ({_mark(secret)})")


def secrets_in(value: Any, name: str = "") -> list[str]:
    """Returns the values that `redacted` would hide, in whole or in part."""
    secrets: list[str] = []
    _replace_secrets(value, name, lambda secret, _: secrets.append(secret))
    return secrets


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Returns free text with the known `secrets` hidden, and the tokens and URIs' passwords that show as such."""
    for secret in sorted((each for each in secrets if len(each) >= MIN_SECRET_LENGTH), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return without_passwords(_ISSUED.sub(HIDDEN, text))


def has_placeholder(value: Any, name: str) -> bool:
    """Returns whether `value` has, in the place of a secret, the stars that were printed for it."""
    return HIDDEN in secrets_in(value, name) or bool(_PLACEHOLDER.search(json.dumps(value)))


def redacted_by_first_rule(value: Any, name: str = "") -> Any:
    """Returns what `redacted` did in the first releases, which hid ordinary names such as `token_mixer` too."""
    if isinstance(value, dict):
        return {key: redacted_by_first_rule(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_by_first_rule(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if _FIRST_SECRET_NAME.search(_FIRST_TOKENIZER_WORDS.sub("", name)) else without_passwords(value)
    return value


@functools.cache
def _mark(secret: str) -> str:
    """Returns a few digits that tell a secret from others. Marks get into logs, so the hash is a slow one."""
    return hashlib.scrypt(secret.encode(errors="replace"), salt=b"raydp", n=2**14, r=8, p=1, dklen=3).hex()


def _replace_secrets(value: Any, name: str, replace: Callable[[str, str], Any]) -> Any:
    """Returns a copy of `value` with each secret replaced by `replace(the secret, what may be shown of it)`."""
    name = re.sub(r"^(sweep\.)?(args|env)\.", "", name)
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if isinstance(value, dict):  # all that is under a name such as `credentials` is secret
        inherited = name if _CREDENTIAL_NAME.search(words) else ""
        return {key: _replace_secrets(item, inherited or str(key), replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_secrets(item, name, replace) for item in value]
    if type(value) in (int, float) and _PASSWORD_NAME.search(words):
        return replace(str(value), HIDDEN)
    if not isinstance(value, str):
        return value
    if _is_credential(value, words, is_variable=name.isupper()):
        return replace(value, HIDDEN)
    return value if (shown := without_passwords(value)) == value else replace(value, shown)


def _is_credential(text: str, words: str, is_variable: bool) -> bool:
    """Returns whether `text` is a credential. Models have tokens, keys and passes too, so the text may decide."""
    if _CREDENTIAL_NAME.search(words) or _ISSUED.fullmatch(text):
        return True
    if re.search(r"\b(token|key|pass)\b", words) and _GENERATED.search(text):
        return True
    if _ORDINARY_NAME.search(words) or not re.search(r"\b(token|pass)\b| key( id)?$", words):
        return False
    if words.startswith(("token ", "pass ")):  # as in `token_mixer` and `pass_through`
        return is_variable and not _PLAIN_WORDS.fullmatch(text)
    if is_variable or words.endswith(" pass"):
        return True
    return not (_TOKENIZER_SYMBOL.fullmatch(text) or (_PLAIN_WORDS.fullmatch(text) and not words.endswith(" token")))
