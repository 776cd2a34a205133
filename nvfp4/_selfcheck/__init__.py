"""Checks a backend against the oracle on the user's own card, and remembers the verdict.

The cases run in a child process, since a wrong kernel can hang or poison the process that launched it.
"""

from nvfp4._selfcheck.process import Outcome, run_cases
from nvfp4._selfcheck.verdicts import first_failure, remember

__all__ = ["Outcome", "first_failure", "remember", "run_cases"]
