"""Radiographs with their reports: a reader a format, and one rule for all of them."""

from data.reports.formats import read_reports, recognise
from data.reports.samples import ReportSample, split_by_group

__all__ = ["ReportSample", "read_reports", "recognise", "split_by_group"]
