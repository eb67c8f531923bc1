"""A Hub dataset at one commit, and its listings, for which all processes that share `HF_HOME` ask only once."""

import contextlib
import hashlib
import json
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from filelock import FileLock

from lazydata.base.cache import Cache
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session

T = TypeVar("T")
Entry = dict[str, Any]

PREFIX = "hf://datasets/"
API_SECONDS = 60  # The client's own 10 are too few for a busy Hub.
_LOG_IN = "run `hf auth login` or pass token="
# One question at a time in each process, as some change the settings of `datasets` for a while.
_locks: dict[int, threading.RLock] = {}
_answers = Cache()


class NoRevision(LazyDataError):
    pass


@dataclass(frozen=True)
class HubRepo:
    """A process resolves a revision once, so all its sources see the same commit. It lists like a file system."""

    name: str
    revision: str | None
    token: str | bool | None = field(repr=False)
    policy: Policy = field(default_factory=Policy, compare=False)

    @property
    def commit(self) -> str:
        """The commit that the revision names. Asking for it also shows that the token may see the repo."""
        from huggingface_hub import HfApi

        def ask() -> str:
            api = HfApi(token=self.token)
            return str(api.dataset_info(self.name, revision=self.revision, expand=["sha"], timeout=API_SECONDS).sha)

        with _locks.setdefault(os.getpid(), threading.RLock()):
            return _answers.load(self, partial(self._ask_with_retries, ask, first_contact=True))

    def answer(self, question: list[Any], ask: Callable[[], T]) -> T:
        """Return `ask()`, which gives JSON that depends on the commit and `question` alone. It is kept on disk."""
        from huggingface_hub import constants

        key = hashlib.sha256(json.dumps([constants.ENDPOINT, self.name, self.commit, question]).encode()).hexdigest()
        path = Path(constants.HF_HOME, "lazydata", "listings-v1", f"{key}.json")
        with _locks.setdefault(os.getpid(), threading.RLock()):
            return _answers.load(
                key, partial(_load_or_ask, path, partial(self._ask_with_retries, ask), self.policy.patience)
            )

    def files(self, sizes: dict[str, int], root: str | None = None) -> list[File]:
        """Return a file for each path in `sizes`. Messages show the files under `root`, or else by their URLs."""
        from huggingface_hub import hf_hub_url

        base = hf_hub_url(self.name, "", repo_type="dataset", revision=self.commit)
        headers, urls = partial(hub_headers, self.token), {path: base + quote(path) for path in sizes}
        return [
            File(f"{root}/{path}" if root else url, sizes[path], posixpath.basename(path), None, headers, None, url)
            for path, url in urls.items()
        ]

    def ls(self, folder: str, detail: bool = True) -> list[Entry]:
        return self._tree(folder, recursive=False)

    def find(self, folder: str, detail: bool = True) -> dict[str, Entry]:
        return {entry["name"]: entry for entry in self._tree(folder, recursive=True) if entry["type"] == "file"}

    def info(self, path: str) -> Entry:
        if not path:
            return {"name": path, "type": "directory"}
        if not any(character in posixpath.dirname(path) for character in "*?["):
            for entry in self.ls(posixpath.dirname(path)):
                if entry["name"] == path:
                    return entry
        raise FileNotFoundError(path)

    def _tree(self, folder: str, *, recursive: bool) -> list[Entry]:
        """Return the entries of a folder in the repo, or none if the folder does not exist."""
        from huggingface_hub import HfApi, RepoFile
        from huggingface_hub.errors import EntryNotFoundError

        def ask() -> list[Entry]:
            listing = partial(HfApi(token=self.token).list_repo_tree, repo_type="dataset", revision=self.commit)
            try:
                return [
                    {"name": entry.path, "type": "file", "size": entry.size}
                    if isinstance(entry, RepoFile)
                    else {"name": entry.path, "type": "directory"}
                    for entry in listing(self.name, folder, recursive=recursive)
                ]
            except EntryNotFoundError:
                return []

        return self.answer(["tree", folder, recursive], ask)

    def _ask_with_retries(self, ask: Callable[[], T], *, first_contact: bool = False) -> T:
        from lazydata.sources.transport.http import retry

        def attempt() -> T:
            try:
                return ask()
            except LazyDataError:
                raise
            except Exception as error:  # `datasets` raises a dozen built-in types.
                raise self._explain(error) from None

        with contextlib.closing(Session()) as session:
            subject = f"the Hub dataset {self.name}"
            return retry(attempt, subject, session, patience=self.policy.patience, first_contact=first_contact)

    def _explain(self, error: Exception) -> Exception:
        """Return the error to raise for what the Hub client raised: `Transient` if another attempt may work."""
        from httpx2 import ReadTimeout, TransportError
        from huggingface_hub import errors, is_offline_mode

        from lazydata.sources.transport.http import USED_UP, Transient, raise_if_transient

        text = str(error).replace(self.token, "***") if isinstance(self.token, str) else str(error)
        if is_offline_mode():
            return LazyDataError(f"{self.name} is not on disk and the Hub is switched off; unset HF_HUB_OFFLINE")
        for cause in _error_chain(error):
            if isinstance(cause, errors.GatedRepoError) or "is a gated" in text:
                return LazyDataError(f"{self.name} is gated; accept its terms on its Hub page, then {_LOG_IN}")
            if isinstance(cause, errors.RevisionNotFoundError):
                return NoRevision(
                    f"{self.name} has no revision {self.revision!r}; pass a branch, tag or commit that it has, "
                    "or leave revision= out"
                )
            if isinstance(cause, errors.RepositoryNotFoundError):
                return LazyDataError(
                    f"{self.name} is neither a path on disk nor a Hub dataset that you can see; check the name, "
                    f"and if it is private {_LOG_IN}"
                )
            if (response := getattr(cause, "response", None)) is not None:
                if response.status_code == 402:
                    return LazyDataError(f"cannot read the Hub dataset {self.name}: HTTP 402; {USED_UP}")
                try:
                    raise_if_transient(response)
                except Transient as transient:
                    return transient
            elif isinstance(cause, ReadTimeout):
                return Transient("the Hub is slow to answer")
            elif isinstance(cause, ConnectionError | TransportError) or "LocalEntryNotFoundError" in text:
                return Transient("no connection to the Hub, and no such path on disk", None)
        return LazyDataError(
            f"cannot resolve the Hub dataset {self.name}: {type(error).__name__}: {text!r}; "
            "check its files and card on the Hub"
        )


def list_path(url: str, policy: Policy, token: str | bool | None, revision: str | None) -> tuple[str, dict[str, File]]:
    """Return the kind of thing that an `hf://datasets/` URL is, and its files.

    The files of a folder go by their path inside it.
    """
    from huggingface_hub.utils import parse_hf_uri

    from lazydata.sources.transport.stores import entries_at

    try:
        parsed = parse_hf_uri(url.rstrip("/"))
    except ValueError:
        raise LazyDataError(f"{url!r} is not of the form {PREFIX}owner/name[@revision]/path") from None
    if revision and parsed.revision not in (None, revision):
        raise LazyDataError(f"{url!r} names a revision already; leave revision= out")
    repo, path = HubRepo(parsed.id, parsed.revision or revision, token, policy), parsed.path_in_repo
    kind, entries = entries_at(repo, path)
    root, skipped = url.rstrip("/").removesuffix(path).rstrip("/"), len(path) if kind == "folder" else 0
    sizes = {name: entry["size"] for name, entry in entries.items() if entry["type"] == "file"}
    return kind, {name[skipped:].lstrip("/"): file for name, file in zip(sizes, repo.files(sizes, root), strict=True)}


def _load_or_ask(path: Path, ask: Callable[[], T], patience: float) -> T:
    """Return the JSON in `path`, which the first process to get here writes.

    Trouble with the folder only costs the asking.
    """
    with contextlib.ExitStack() as lock_stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock_stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=patience))
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        answer = ask()
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(answer), encoding="ascii")
        return answer


def _error_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def hub_headers(token: str | bool | None) -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers

    return build_hf_headers(token=token, library_name="lazydata")
