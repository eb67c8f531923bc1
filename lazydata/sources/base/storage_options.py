"""The storage options that a recipe or a state may hold: those that are no secret, and name no code or local file."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError

NO_CREDENTIALS = (
    "a recipe may hold no key, secret, token or password. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (and any "
    "AWS_SESSION_TOKEN) in the environment, or name an AWS profile as in 'storage_options: {profile: mine}'"
)
_CREDENTIAL = re.compile(r"(?i)secret|passw|credential|access.?key|(?<![a-z])(key|token|user|username|auth)(?![a-z])")


class _Kind(NamedTuple):
    pattern: str
    wanted: str


_FLAG = _Kind("(?i)true|false", "true or false")
_NAME = _Kind(r"[\w.@+ -]{1,128}", "a name")
_ENDPOINT = _Kind(r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?(/[\w./~-]*)?", "a URL such as https://host:9000")
_S3: dict[str, Any] = {
    "anon": _FLAG,
    "endpoint_url": _ENDPOINT,
    "profile": _NAME,
    "requester_pays": _FLAG,
    "use_ssl": _FLAG,
    "client_kwargs": {"endpoint_url": _ENDPOINT, "region_name": _NAME, "use_ssl": _FLAG},
    "config_kwargs": {
        "region_name": _NAME,
        "signature_version": _NAME,
        "s3": {"addressing_style": _Kind("auto|path|virtual", "auto, path or virtual")},
    },
}
_HARMLESS = _S3 | {"s3": _S3}  # In a chain such as zip://*.jsonl::s3://bucket/a.zip, options go under their scheme.


def names_credential(name: object) -> bool:
    """Return whether an option of this name would hold a key, a secret, a token or a password."""
    return _CREDENTIAL.search(str(name)) is not None


def checked_options(options: object) -> dict[str, Any]:
    """Return `options` with truth values in place of their text, and refuse any that is not known to be harmless.

    No message repeats a value.
    """
    return _checked(options, _HARMLESS, "", drops_unknown=False)


def harmless_options(options: object) -> dict[str, Any]:
    """Return those of `options` that are known to be harmless.

    A known option with an unusable value is an error, since without its endpoint a path would name another server.
    """
    return _checked(options, _HARMLESS, "", drops_unknown=True)


def _checked(options: object, known: dict[str, Any], place: str, *, drops_unknown: bool) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise LazyDataError(f"{place.rstrip('.') or 'it'} must be a mapping, with options among {list(known)}")
    checked: dict[str, Any] = {}
    for name, value in options.items():
        if name not in known:
            if not drops_unknown:
                raise LazyDataError(_refusal(name, known, place))
        elif value is None:
            continue
        elif isinstance(kind := known[name], _Kind):
            checked[str(name)] = _checked_value(value, kind, place + name)
        elif inner := _checked(value, kind, f"{place}{name}.", drops_unknown=drops_unknown):
            checked[str(name)] = inner
    return checked


def _checked_value(value: object, kind: _Kind, name: str) -> str | bool:
    text = str(value) if isinstance(value, str) or (kind is _FLAG and isinstance(value, bool)) else ""
    if kind is _ENDPOINT and re.search("[@?]", text):
        raise LazyDataError(f"{name} has a user, a password or a query, and {NO_CREDENTIALS}")
    if not re.fullmatch(kind.pattern, text):
        raise LazyDataError(f"{name} must be {kind.wanted}")
    return text.lower() == "true" if kind is _FLAG else text


def _refusal(name: object, known: dict[str, Any], place: str) -> str:
    if names_credential(name):
        return NO_CREDENTIALS
    # After a slip such as a missing colon, a secret may stand where a name should.
    option = repr(f"{place}{name}") if re.fullmatch("[a-z_]{1,30}|s3_[a-z_]{1,30}", str(name)) else "one of its keys"
    if name == "region_name":
        remedy = "write 'client_kwargs: {region_name: ...}'"
    elif nearest := difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.7):
        remedy = f"did you mean {nearest[0]!r}?"
    else:
        remedy = f"use one of {list(known)}, or pass it to ld.source in Python"
    return f"{option} is not an option that a recipe may give; {remedy}"
