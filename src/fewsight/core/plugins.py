"""Users' own methods, views and backbones: how their code is loaded, and the names that it registers.

Code is loaded only where the user names it: an installed package's entry point, ``FEWSIGHT_PLUGINS``, or the
key ``plugins``. Nothing that fewsight stores says where a plugin's code is.
"""

import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches, metadata, util
from pathlib import Path
from typing import Any, TypeVar

from fewsight.core.code_digest import files_digest, import_root, live_digest, with_own_imports
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import notify

ENTRY_POINTS = "fewsight.plugins"
VARIABLE = "FEWSIGHT_PLUGINS"
KEY = "plugins"
HOW_TO_LOAD = f"install its package, or name its file with {VARIABLE}=FILE.py"
KindT = TypeVar("KindT", bound=type)


@dataclass(frozen=True)
class Plugin:
    """A class that the user registered, with the version of its code."""

    kind: type
    file: Path | None
    """``None`` if only this process has it: it was defined in a notebook or in the running script."""
    files_version: str
    """Taken when it was registered, because the files may be edited while it is in use."""

    @property
    def version(self) -> str:
        return self.files_version or live_digest(self.kind)


@dataclass
class _PluginState:
    """What this process has loaded so far."""

    plugins: dict[str, Plugin] = field(default_factory=dict)
    """By role and name, as in ``method vicreg``."""
    loaded: dict[Path, str] = field(default_factory=dict)
    """The digest of each file when it was last loaded."""
    has_entry_points: bool = False
    """Whether the installed packages' plugins have been loaded."""
    variable: str = ""
    """The value of ``FEWSIGHT_PLUGINS`` when it was last read."""


_state = _PluginState()
# A thread must not look a name up while another is halfway through loading it.
_loading_lock = threading.RLock()


class Registry(Mapping[str, KindT]):
    """Classes of one role by name: the built-in ones, then the plugins."""

    def __init__(self, role: str, built_in: Mapping[str, KindT] | None = None) -> None:
        self.role = role
        self.built_in = built_in or {}

    def __getitem__(self, name: str) -> KindT:
        return self.built_in[name] if name in self.built_in else self._added()[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.built_in, *self._added()])

    def __len__(self) -> int:
        return len(self.built_in) + len(self._added())

    def _added(self) -> dict[str, Any]:
        with _loading_lock:
            _discover()
            named = [(key.split(), plugin) for key, plugin in _state.plugins.copy().items()]
        return {name: plugin.kind for (role, name), plugin in named if role == self.role}

    def add(self, kind: KindT, reserved: Iterable[str]) -> None:
        """Register a class under its ``name``. Only the same file, loaded again, may reuse a name."""
        name = vars(kind).get("name")
        role = self.role
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise FewsightError(
                f"The {role} {kind.__name__} needs a name of its own, in lower-case letters, digits and _. "
                f'Add a line like name = "{kind.__name__.lower()}" to the class.'
            )
        file = _file_of(kind)
        earlier = _state.plugins.get(f"{role} {name}")
        if name in (*self.built_in, *reserved) or (earlier and earlier.file != file):
            owner = f"{earlier.file or 'this session'}" if earlier else "fewsight"
            raise FewsightError(f"The {role} name '{name}' is taken by {owner}. Choose another.")
        version = files_digest(with_own_imports(file)) if file else ""
        _state.plugins[f"{role} {name}"] = Plugin(kind, file, version)

    def versions(self, names: Iterable[str]) -> dict[str, str]:
        """Return the version of the code of each of ``names`` that is a plugin."""
        keys = (f"{self.role} {name}" for name in names)
        return {key: _state.plugins[key].version for key in keys if key in _state.plugins}

    def unknown(self, name: str, choices: Iterable[str]) -> FewsightError:
        """Make the error for a name that is not registered."""
        return FewsightError(
            f"{unknown_name(self.role, name, choices)} For a {self.role} of your own, put @register on its "
            f"class, and {HOW_TO_LOAD} or the setting {KEY}=FILE.py."
        )


def _file_of(kind: type) -> Path | None:
    """Return the file from which another process could import a class, if there is one."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file or kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        return None
    return Path(file).resolve() if Path(file).suffix == ".py" else None


def plugin_files() -> dict[str, Path | None]:
    """Return the file that another process has to load for each plugin."""
    return {key: plugin.file for key, plugin in _state.plugins.items()}


def _discover() -> None:
    """Load the plugins of installed packages and of ``FEWSIGHT_PLUGINS``, unless that is done."""
    # Each is marked first, because a plugin may itself look a name up.
    if not _state.has_entry_points:
        _state.has_entry_points = True
        for entry in metadata.entry_points(group=ENTRY_POINTS):
            try:
                with _explained(entry.value):
                    entry.load()
            except FewsightError as error:
                notify(f"An installed plugin is left out. {error}", kind="plugin left out")
    named = os.environ.get(VARIABLE, "")
    if named != _state.variable:
        _state.variable = named
        try:
            load_plugins([part for part in named.split(os.pathsep) if part])
        except FewsightError as error:
            _state.variable = ""
            raise FewsightError(f"In {VARIABLE}: {error}") from error


def load_plugins(given: Any, home: Path | None = None) -> None:
    """Import ``given``: a ``.py`` file, a module's name or a list of them. Paths start at ``home``."""
    sources = given if isinstance(given, list | tuple) else [given]
    for source in sources:
        if not isinstance(source, str | os.PathLike) or not str(source):
            raise FewsightError(f'The setting {KEY} cannot be {given!r}. Write it like ["my_method.py"].')
        if all(map(str.isidentifier, str(source).split("."))) and not str(source).endswith(".py"):
            with _explained(str(source)):
                import_module(str(source))
            continue
        file = ((home or Path()) / Path(source).expanduser()).resolve()
        if file.suffix != ".py" or not file.is_file():
            raise FewsightError(f"The plugin {file} is not a .py file that exists. Check the path.")
        with _loading_lock, _explained(str(source)):
            _load_file(file)


def _load_file(file: Path) -> None:
    """Import a file. If it or a helper of its own has been edited since, import them again."""
    files = with_own_imports(file)
    version = files_digest(files)
    if version == _state.loaded.get(file):
        return
    registered = {plugin.files_version for plugin in _state.plugins.values() if plugin.file == file}
    if file in _state.loaded or registered - {version}:
        _forget(files)
    _state.loaded[file] = ""
    root = import_root(file)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    invalidate_caches()
    if root != file.parent:
        import_module(".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    elif file not in plugin_files().values():
        _execute(file, file.stem if _is_own_name(file) else f"fewsight_plugin_{version}")
    _state.loaded[file] = version


def _forget(files: set[Path]) -> None:
    """Drop these files' modules and plugins, so that the next import runs them again."""
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if origin and Path(origin) in files:
            del sys.modules[name]
    _state.plugins = {key: plugin for key, plugin in _state.plugins.items() if plugin.file not in files}


def _is_own_name(file: Path) -> bool:
    """Tell whether importing the file's stem gives this file, as it does not for ``random.py``."""
    with suppress(ImportError, ValueError):
        spec = util.find_spec(file.stem) if file.stem.isidentifier() else None
        return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file
    return False


def _execute(file: Path, name: str) -> None:
    spec = util.spec_from_file_location(name, file)
    assert spec is not None
    module = util.module_from_spec(spec)
    sys.modules[name] = module
    # From the source: cached bytecode misses an edit of the same length in the same second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """Turn whatever a plugin raises on import into an error that names its line."""
    try:
        yield
    except FewsightError:
        raise
    except Exception as error:
        top_level = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({top_level[-1].filename}, line {top_level[-1].lineno})" if top_level else ""
        is_absent = isinstance(error, ModuleNotFoundError) and not top_level
        fix = "Install it, or name its .py file." if is_absent else "Fix it, and repeat the command."
        raise FewsightError(
            f"The plugin {source} cannot be loaded: {type(error).__name__}: {error}{place}. {fix}"
        ) from error
