"""A user's own strategy: `my_rule.py:MyRule`, or `module:Class`."""

import functools
import importlib
import sys
import traceback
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


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _load(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UserError(f"`strategy` names {source}, which does not exist")
    try:
        if is_file:
            return _run_file(source, Path(source).read_bytes())
        return importlib.import_module(source)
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
