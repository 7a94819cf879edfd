"""The base of every component's settings, and their errors in the user's own words."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import ErrorDetails

from fedsilo_core.errors import UserError, unknown_name


class Typed(str):
    """A value from the command line. As a path, it is relative to the working directory."""


def _anchor(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not value:
        raise ValueError(f"input should be a path, not {value!r}")
    folder = Path() if isinstance(value, Typed) else info.context or Path()
    path = folder.resolve() / Path(str(value).replace("\\", "/")).expanduser()
    return Path(os.path.normpath(path))  # links stay: labels and images lie beside the link


UserPath = Annotated[Path, BeforeValidator(_anchor)]
"""A path as a user writes it: relative to the file that it stands in."""
# Strict, so that `rounds = true` is a mistake and not one round.
Count = Annotated[int, Field(strict=True, ge=1)]
Whole = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0)]
NonNegative = Annotated[float, Field(strict=True, ge=0)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
_IN_TOML_WORDS = {
    "model_type": "input should be a table",
    "dict_type": "input should be a table",
    "tuple_type": "input should be a list",
}


class Settings(BaseModel):
    """Frozen settings. Files spell a field `local_steps` as `local-steps`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], table: str = "", folder: Path | None = None) -> Self:
        """Check what a user wrote in `[table]` of a file that lies in `folder`."""
        try:
            return cls.model_validate(values, context=folder, by_name=False)
        except ValidationError as error:
            # A misspelt key also shows up as a missing one; the misspelling is the cause.
            cause = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            raise UserError(_describe(cls, cause, table)) from None

    def dump(self) -> dict[str, Any]:
        """Plain values, fit for JSON and TOML, that `parse` reads back."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def paths(self) -> dict[str, Path]:
        """The settings that name a file or folder, by key."""
        fields = type(self).model_fields
        return {fields[name].alias or name: v for name, v in self if isinstance(v, Path)}


def _describe(owner: type[BaseModel], error: ErrorDetails, table: str) -> str:
    path, keys = _locate(owner, error["loc"])
    prefix = "".join(f"{part}." for part in [table, *path[:-1]] if part)
    name = prefix + path[-1] if path else table
    if error["type"] == "extra_forbidden":
        if len(path) == 1 and (home := _table_with(owner, path[0])):
            return f"unknown setting '{name}'; did you mean '{prefix}{home}.{path[0]}'?"
        return unknown_name("setting", path[-1], keys, prefix)
    if error["type"] == "missing":
        return f"the setting '{name}' is required"
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
        return f"setting '{name}': {cause}" if name else cause
    message = _IN_TOML_WORDS.get(error["type"], error["msg"])
    return f"setting '{name}': {message[0].lower()}{message[1:]}, not {error['input']!r}"


def _locate(owner: Any, location: tuple[int | str, ...]) -> tuple[list[str], list[str]]:
    """The keys that lead to an error, and the keys valid in the innermost table."""
    path: list[str] = []
    keys: list[str] = []
    for part in location:
        if isinstance(part, int):
            continue
        if getattr(owner, "__origin__", None) is dict:
            owner = get_args(owner)[1]
        elif table := _table_in(owner):
            fields = {field.alias or name: field for name, field in table.model_fields.items()}
            keys = list(fields)
            owner = fields[part].annotation if part in fields else None
        else:
            break  # what follows names a member of a union, not a key
        path.append(part)
    return path, keys


def _table_with(owner: type[BaseModel], key: str) -> str | None:
    """The one table of `owner` that has this key."""
    homes = [
        field.alias
        for field in owner.model_fields.values()
        if (table := _table_in(field.annotation)) and key.replace("-", "_") in table.model_fields
    ]
    return homes[0] if len(homes) == 1 else None


def _table_in(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *get_args(annotation))
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)
