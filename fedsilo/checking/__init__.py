"""Reading all data and training nothing."""

from fedsilo.checking.checker import check
from fedsilo.checking.printing import print_check
from fedsilo.checking.result import Check, CheckedSet

__all__ = ["Check", "CheckedSet", "check", "print_check"]
