"""Who may call the server."""

import hmac
import ipaddress
import re

from lazydata.base.errors import LazyDataError
from lazydata.service.ledger import Ledger, digest

TOKEN_VARIABLE = "LAZYDATA_TOKEN"


class Refused(LazyDataError):
    """The caller has no valid token."""


class Authenticator:
    """Admits callers by their tokens. None is needed on loopback, unless one is shared or was ever issued."""

    def __init__(self, host: str, shared_token: str | None, ledger: Ledger) -> None:
        self._shared = digest(checked_token(shared_token)) if shared_token else None
        self._ledger = ledger
        if not _is_loopback(host) and not self._shared and not ledger.has_tokens:
            raise LazyDataError(
                f"other machines can reach {host}, so it needs a token; set {TOKEN_VARIABLE}, "
                "or give each peer its own with lazydata token add"
            )

    def admit(self, authorization: str | None) -> str | None:
        """Return the name on the caller's own token, or None for any other caller that may come in."""
        if not self._shared and not self._ledger.has_tokens:
            return None
        token = (authorization or "").removeprefix("Bearer ")
        if self._shared and hmac.compare_digest(digest(token), self._shared):
            return None
        if (name := self._ledger.owner_of(token)) is None:
            raise Refused("the token is missing, wrong or revoked")
        return name


def checked_token(token: object) -> str:
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,1024}", token)):
        raise LazyDataError("the token is not usable; it must be ASCII with no spaces or line breaks")
    return token


def url_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
