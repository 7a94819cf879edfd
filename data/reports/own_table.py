"""A hospital's own table, with a row an image."""

from data.dataset import Source
from data.reports.listing import Listing
from data.reports.sections import TEXT_COLUMNS
from data.tables import Columns, read_table
from fedsilo_core.errors import UserError

_COLUMNS: Columns = {
    "image": (
        *("imagepath", "imgpath", "imagefile", "imagefilename", "imagename"),
        *("filepath", "path", "filename", "imageid"),
    ),
    "report": ("reporttext",),
    "findings": (),
    "impression": ("impressions", "conclusion"),
    "patient": ("patientid", "subjectid", "subject", "patientnumber", "patientno", "mrn"),
    "study": ("studyid", "studyinstanceuid", "studyuid", "accessionnumber", "accession"),
    "view": ("viewposition", "projection", "frontallateral"),
    "normal": ("isnormal",),
}


def read(source: Source) -> Listing:
    table = read_table(source, _COLUMNS)
    if not set(table.header) & set(TEXT_COLUMNS):
        raise UserError(
            f"{source.path} needs a column 'report', or 'findings' and 'impression'; "
            f'it has {", ".join(table.header)}. Name yours, as in columns = {{ report = "…" }}'
        )
    return Listing(table.rows, [source.path.parent, source.path.parent / "images"])
