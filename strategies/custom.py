"""A user's own strategy: `my_rule.py:MyRule`, or `module:Class`."""

import ast
import functools
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from fedsilo_core.digest import digest
from fedsilo_core.errors import UserError, unknown_name
from strategies.base import SiteHalf, Strategy


def load_custom(source: str, name: str) -> type[Strategy]:
    module = _load(source)
    found = getattr(module, name, None)
    if found is None:
        offered = [key for key, value in vars(module).items() if _extends(value, Strategy)]
        raise UserError(f"{source}: {unknown_name('class', name, set(offered) - {'Strategy'})}")
    if not _extends(found, Strategy):
        raise UserError(f"{source}: '{name}' must be a subclass of `fedsilo.Strategy`")
    strategy: type[Strategy] = found
    if not _extends(strategy.Options, Strategy.Options):
        raise UserError(f"{source}: '{name}.Options' must be a subclass of `Strategy.Options`")
    if not _extends(strategy.Site, SiteHalf):
        raise UserError(f"{source}: '{name}.Site' must be a subclass of `fedsilo.SiteHalf`")
    if strategy.aggregate is Strategy.aggregate and strategy.round is Strategy.round:
        raise UserError(f"{source}: '{name}' must define `aggregate` or `round`")
    return strategy


def source_digest(source: str) -> str:
    """Of the module's file, and of the neighbours that it imports. Line endings do not count."""
    file = getattr(_load(source), "__file__", None) or ""
    files, texts = [Path(file)] * file.endswith(".py"), []
    for path in files:  # grows as imports are found
        code = path.read_bytes()
        texts.append([line.hex() for line in code.splitlines()])
        beside = (files[0].parent / f"{name.replace('.', '/')}.py" for name in _imports(code))
        files += [
            found for found in dict.fromkeys(beside) if found.is_file() and found not in files
        ]
    return digest(texts)


def _imports(code: bytes) -> Iterator[str]:
    """Every name that may be a module's."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = [node.module] if node.module else []
            yield from package
            yield from (".".join([*package, alias.name]) for alias in node.names)


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _load(source: str) -> ModuleType:
    try:
        code = Path(source).read_bytes() if source.endswith(".py") else None
    except FileNotFoundError:
        raise UserError(f"`strategy` names {source}, which does not exist") from None
    except OSError as error:
        raise UserError(f"cannot read {source}: {error.strerror}") from None
    try:
        return importlib.import_module(source) if code is None else _run_file(source, code)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == source]
        raise UserError(
            f"cannot load the strategy {source}{''.join(lines[-1:])}: "
            f"{type(error).__name__}: {' '.join(str(error).split())}"
        ) from None


@functools.cache
def _run_file(path: str, code: bytes) -> ModuleType:
    """Under a name of its own, and with its folder last on the path, so it shadows nothing."""
    module = ModuleType(f"fedsilo_strategy_{digest(path)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # where pydantic and dataclasses look up its names
    search = list(sys.path)
    sys.path.append(str(Path(path).parent))
    try:
        exec(compile(code, path, "exec"), vars(module))
    finally:
        sys.path[:] = search
    return module
