"""Checks a backend against the oracle on the user's own card, and remembers the verdict.

The cases run in a child process, since a wrong kernel can hang or poison the process that launched it.
"""
