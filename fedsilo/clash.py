"""Our top-level packages have common names, which a user's own files can shadow."""

import importlib.util
from pathlib import Path

_PACKAGES = ("simulation", "server_app", "client_app", "strategies", "models", "data")


def refuse_shadowed_packages() -> None:
    root = Path(__file__).resolve().parents[1]
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parents[1] != root:
            raise ImportError(
                f"{spec.origin} hides fedsilo's own package '{name}'. Rename it, or start Python "
                "from another folder or with -P. The `fedsilo` command is not affected."
            )
