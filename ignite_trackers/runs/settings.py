"""The settings that lie beside another trainer's log. The YAML is only parsed, so no object is ever made from it."""

import contextlib
from pathlib import Path
from typing import Any

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.secrets import SecretMasker

SETTINGS_FILES = ("hparams.yaml", "args.yaml")
_MOST_BYTES = 2 * 10**6
_STANDARD = "tag:yaml.org,2002:"
_PLAIN_SCALARS = ("null", "bool", "int", "float")


def settings_in(folder: Path, known: dict[str, Any], damage: list[str]) -> dict[str, Any]:
    """With the `known` ones, and with secrets masked. `damage` gets a sentence for a file that can't be read."""
    # Imported here, because YAML and NumPy take longer than listing runs of our own.
    import yaml

    from ignite_trackers.core.config import plain_config

    settings = dict(known)
    for path in filter(Path.is_file, (folder / name for name in SETTINGS_FILES)):
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise ValueError(f"it has over {_MOST_BYTES // 10**6} MB")
            node = yaml.compose(path.read_bytes(), yaml.SafeLoader)
            found = _plain(node, yaml.SafeLoader(""), {}) if node else {}
            if not isinstance(found, dict):
                raise ValueError("it holds no names with values")
            settings.update(found)
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            damage.append(f"The settings in {path} are left out: {' '.join(str(error).split())}.")
    return SecretMasker().config(plain_config(settings, ErrorReporter()))


def _plain(node: Any, loader: Any, done: dict[int, Any]) -> Any:
    """An alias is the same node again, so `done` keeps a small file from unfolding into a huge one."""
    if id(node) not in done:
        done[id(node)] = "(itself)"
        done[id(node)] = _converted(node, loader, done)
    return done[id(node)]


def _converted(node: Any, loader: Any, done: dict[int, Any]) -> Any:
    """An object becomes the name of its class, unless it is only a holder of settings or a path."""
    tag = node.tag.removeprefix(_STANDARD)
    class_name = tag.partition(":")[2]
    if node.id == "scalar":
        if tag in _PLAIN_SCALARS:
            with contextlib.suppress(ValueError, LookupError):
                return loader.construct_object(node)
        return "(binary)" if tag == "binary" else class_name or node.value
    if node.id == "sequence":
        if not class_name:
            return [_plain(item, loader, done) for item in node.value]
        is_path = class_name.startswith("pathlib.")
        return Path(*(item.value for item in node.value if item.id == "scalar")).as_posix() if is_path else class_name
    fields = {key.value: value for key, value in node.value if key.id == "scalar"}
    if "dictitems" in fields and class_name:
        return _plain(fields["dictitems"], loader, done)
    if class_name and not class_name.endswith("Namespace"):
        return class_name
    return {name: _plain(value, loader, done) for name, value in fields.items()}
