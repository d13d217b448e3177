"""Keys as MLflow takes them. One that it refuses would cost the whole batch."""

import functools
import hashlib
import re
from collections.abc import Collection, Iterable
from typing import Any

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.formatting import printable
from ignite_trackers.trackers.mlflow.store import check_server, keeps_keys_as_files

_LONGEST = 250
_LONGEST_FILE_NAME_BYTES = 255
_MOST_NAMED = 5
_SPELLED_OUT = {"@": "_at_", "+": "_plus_", "%": "_percent", "=": "_is_"}


class MLflowNames:
    """Gives each key a valid name of its own. A new name is noted in a tag of the run, so that it holds at a resume.

    Args:
        kind: "metrics", "params", "tags" or "media", each of which has its own names.
    """

    def __init__(self, client: Any, run_id: str, kind: str, errors: ErrorReporter) -> None:
        self._client = client
        self._run_id = run_id
        self._kind = kind
        self._errors = errors
        self._tag_prefix = f"ignite_trackers.renamed.{kind}."
        self._names: dict[str, str] = {}

    def of(self, keys: Collection[str]) -> list[str]:
        if new := [key for key in keys if key not in self._names]:
            self._name(new)
            if renamed := [f"{key[:80]!r} as {self._names[key][:80]!r}" for key in new if self._names[key] != key]:
                listed = printable(", ".join(renamed[:_MOST_NAMED]))
                message = f"MLflow refuses some keys, so it gets {listed}, and others alike."
                self._errors.announce_once("MLflow keys", message)
        return [self._names[key] for key in keys]

    def _name(self, keys: list[str]) -> None:
        check_server(self._client.tracking_uri)
        stored = self._client.get_run(self._run_id).data  # Anew each time, since the user may log there too.
        noted = {tag: name for tag, name in stored.tags.items() if tag.startswith(self._tag_prefix)}
        taken = {*self._names.values(), *noted.values()}
        paths = _Paths([*taken, *getattr(stored, self._kind, ())])
        # Valid keys go first and keep their names. Deeper ones go first too, so `norm` is renamed, not `norm/*`.
        for key in sorted(keys, key=lambda key: (_valid(key) != key, -key.count("/"), key)):
            tag = self._tag_prefix + _digest(key)[:16]
            name = noted.get(tag) or self._free_name(key, taken, paths)
            if name != key and tag not in noted:
                self._client.set_tag(self._run_id, tag, name)
            self._names[key] = name
            taken.add(name)
            paths.add(name)

    def _free_name(self, key: str, taken: set[str], paths: "_Paths") -> str:
        name = _valid(key)
        if name in taken or len(name) > _LONGEST:
            name = f"{name[: _LONGEST - 7]}_{_digest(key)[:6]}"
        fitted = paths.fit(name)
        if fitted in taken or len(fitted) > _LONGEST or _has_long_part(fitted):
            flat = name.replace("/", "_").encode()[: _LONGEST - 7].decode(errors="ignore")
            fitted = f"{flat}_{_digest(key)[:6]}"
        return fitted if fitted != name and self._are_files else name

    @functools.cached_property
    def _are_files(self) -> bool:
        return self._kind != "media" and keeps_keys_as_files(self._client, self._run_id)


class _Paths:
    """Names as the file store has them, where `a` can't be both a file and the folder of `a/b`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        self._files.add(name)
        while name := name.rpartition("/")[0]:
            self._folders.add(name)

    def fit(self, name: str) -> str:
        """With `_` after each part that is in the way."""
        *folders, file = name.split("/")
        path = ""
        for folder in folders:
            path += folder
            while path in self._files:
                path += "_"
            path += "/"
        path += file
        while path in self._folders:
            path += "_"
        return path


def _has_long_part(name: str) -> bool:
    return any(len(part.encode()) > _LONGEST_FILE_NAME_BYTES for part in name.split("/"))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()


def _valid(key: str) -> str:
    """Letters, digits, `_-.:/` and spaces, as a path with no empty or dotted part."""
    text = re.sub(r"[^\w./: -]", lambda found: _SPELLED_OUT.get(found[0], "_"), key)
    parts = ["_" * len(part) if part in (".", "..") else part for part in text.split("/") if part]
    return re.sub(r"^\.\.", "__", "/".join(parts)) or "_"
