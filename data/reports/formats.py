"""Which reader a path needs."""

from collections.abc import Callable

from data.browsing import require_present
from data.dataset import Dataset, Source
from data.reports import indiana, mimic, open_i, own_table, r2gen
from data.reports.listing import Listing
from data.reports.rule import apply_rule
from data.reports.samples import ReportSample
from data.tables import table_kind
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.files import naming_unreadable

_COLLECTIONS = {"r2gen": r2gen, "open-i": open_i, "indiana-csv": indiana, "mimic-cxr": mimic}
"""In the order of trial: the first may lie beside a table of the later ones, for its views."""
_TABLES = ("csv", "tsv", "jsonl", "xlsx")
_READERS: dict[str, Callable[[Source], Listing]] = {
    **{name: reader.read for name, reader in _COLLECTIONS.items()},
    **dict.fromkeys(_TABLES, own_table.read),
}


@naming_unreadable()
def recognise(source: Source) -> str | None:
    """The name of the report format that `source` states or has. It reads a few kB at most."""
    if source.format:
        return source.format if source.format in _READERS else None
    found = (name for name, reader in _COLLECTIONS.items() if reader.holds(source))
    return next(found, None) or (None if source.path.is_dir() else table_kind(source.path))


@naming_unreadable()
def read_reports(source: Source, *, strict: bool = True) -> Dataset[ReportSample]:
    """Unless `strict`, data with few usable samples or none is returned with its problems."""
    if source.format and source.format not in _READERS:
        cause = unknown_name("report format", source.format, _READERS)
        raise UserError(f"{source.path}: {cause}")
    require_present(source)
    name = recognise(source) or _fallback(source)
    if source.columns and name not in _TABLES:
        raise UserError(f"{source.path}: `columns` is for a table of your own, not for {name}")
    dataset = apply_rule(_READERS[name](source), source)
    if strict:
        if dataset.notes and not dataset.samples and not dataset.skipped:
            raise UserError("; ".join([*dataset.notes, "nothing is left"]))
        dataset.require_usable(source.path)
    return dataset


def _fallback(source: Source) -> str:
    """For an unrecognised file, the reader that can best say what is wrong with it."""
    path, suffix = source.path, source.path.suffix.lower()
    if path.is_dir():
        raise UserError(
            f"{path} is a folder, and not one of {', '.join(_COLLECTIONS)}; "
            "name the table of images and reports"
        )
    if suffix in (".xls", ".ods", ".numbers", ".parquet", ".zip"):
        raise UserError(f"{path}: {suffix} files are not read; give the table as .xlsx or CSV")
    return {".json": "r2gen", ".xml": "open-i", ".tgz": "open-i"}.get(suffix, "csv")
