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

ENTRY_POINTS, VARIABLE, KEY = "fewsight.plugins", "FEWSIGHT_PLUGINS", "plugins"
HOW_TO_LOAD = f"install its package, or name its file with {VARIABLE}=FILE.py"
KindT = TypeVar("KindT", bound=type)


@dataclass(frozen=True)
class Plugin:
    kind: type
    file: Path | None
    """``None`` if only this process has it: it was defined in a notebook or in the running script."""
    files_version: str
    """Taken when it was registered, because the files may be edited while it is in use."""

    @property
    def version(self) -> str:
        return self.files_version or live_digest(self.kind)


@dataclass
class _State:
    plugins: dict[str, Plugin] = field(default_factory=dict)
    """By role and name, as in ``method vicreg``."""
    loaded: dict[Path, str] = field(default_factory=dict)
    has_entry_points: bool = False
    variable: str = ""


_state = _State()
# A thread must not look a name up while another is halfway through loading it.
_loading_lock = threading.RLock()


class Registry(Mapping[str, KindT]):
    """Classes of one role by name: the built-in ones, then the plugins."""

    def __init__(self, role: str, built_in: Mapping[str, KindT] | None = None) -> None:
        self.role, self.built_in = role, built_in or {}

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
        """The same file may register a name again, as it does when it is edited and loaded anew."""
        name, role = vars(kind).get("name"), self.role
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise FewsightError(
                f"The {role} {kind.__name__} needs a name of its own, in lower-case letters, digits and _. "
                f'Add a line like name = "{kind.__name__.lower()}" to the class.'
            )
        file, earlier = _file_of(kind), _state.plugins.get(f"{role} {name}")
        if name in (*self.built_in, *reserved) or (earlier and earlier.file != file):
            owner = f"{earlier.file or 'this session'}" if earlier else "fewsight"
            raise FewsightError(f"The {role} name '{name}' is taken by {owner}. Choose another.")
        version = files_digest(with_own_imports(file)) if file else ""
        _state.plugins[f"{role} {name}"] = Plugin(kind, file, version)

    def versions(self, names: Iterable[str]) -> dict[str, str]:
        """Of the code of those that are plugins."""
        keys = (f"{self.role} {name}" for name in names)
        return {key: _state.plugins[key].version for key in keys if key in _state.plugins}

    def unknown(self, name: str, choices: Iterable[str]) -> FewsightError:
        return FewsightError(
            f"{unknown_name(self.role, name, choices)} For a {self.role} of your own, put @register on its "
            f"class, and {HOW_TO_LOAD} or the setting {KEY}=FILE.py."
        )


def _file_of(kind: type) -> Path | None:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_importable = file and kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    return Path(str(file)).resolve() if is_importable and Path(str(file)).suffix == ".py" else None


def plugin_files() -> dict[str, Path | None]:
    """What another process has to load for each plugin."""
    return {key: plugin.file for key, plugin in _state.plugins.items()}


def _discover() -> None:
    # Each is marked first, because a plugin may itself look a name up.
    if not _state.has_entry_points:
        _state.has_entry_points = True
        for entry in metadata.entry_points(group=ENTRY_POINTS):
            try:
                with _explained(entry.value):
                    entry.load()
            except FewsightError as error:
                notify(f"An installed plugin is left out. {error}", kind="plugin left out")
    if (named := os.environ.get(VARIABLE, "")) != _state.variable:
        _state.variable = named
        try:
            load_plugins([part for part in named.split(os.pathsep) if part])
        except FewsightError as error:
            _state.variable = ""
            raise FewsightError(f"In {VARIABLE}: {error}") from error


def load_plugins(given: Any, home: Path | None = None) -> None:
    """Import ``given``: a ``.py`` file, a module's name or a list of them. Paths start at ``home``."""
    for source in given if isinstance(given, list | tuple) else [given]:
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
    """Again, with its helpers, if any of them has been edited since."""
    files = with_own_imports(file)
    if (version := files_digest(files)) == _state.loaded.get(file):
        return
    registered = {plugin.files_version for plugin in _state.plugins.values() if plugin.file == file}
    if file in _state.loaded or registered - {version}:
        for name, module in list(sys.modules.items()):
            if (origin := getattr(module, "__dict__", {}).get("__file__")) and Path(origin) in files:
                del sys.modules[name]
        _state.plugins = {key: plugin for key, plugin in _state.plugins.items() if plugin.file not in files}
    _state.loaded[file] = ""
    if str(root := import_root(file)) not in sys.path:
        sys.path.append(str(root))
    invalidate_caches()
    if root != file.parent:
        import_module(".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    elif file not in plugin_files().values():
        _execute(file, file.stem if _is_own_name(file) else f"fewsight_plugin_{version}")
    _state.loaded[file] = version


def _is_own_name(file: Path) -> bool:
    """A file called ``random.py`` must not take the place of the library."""
    with suppress(ImportError, ValueError):
        spec = util.find_spec(file.stem) if file.stem.isidentifier() else None
        return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file
    return False


def _execute(file: Path, name: str) -> None:
    spec = util.spec_from_file_location(name, file)
    assert spec is not None
    sys.modules[name] = module = util.module_from_spec(spec)
    # From the source: cached bytecode misses an edit of the same length in the same second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except FewsightError:
        raise
    except Exception as error:
        top_level = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({top_level[-1].filename}, line {top_level[-1].lineno})" if top_level else ""
        is_absent = isinstance(error, ModuleNotFoundError) and not top_level
        fix = "Install it, or name its .py file." if is_absent else "Mend it, and repeat the command."
        raise FewsightError(
            f"The plugin {source} cannot be loaded: {type(error).__name__}: {error}{place}. {fix}"
        ) from error
