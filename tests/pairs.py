"""Chooses a few cases to stand for the product of many options."""

import hashlib
from collections import Counter
from itertools import combinations


def all_pairs(options, allowed=lambda case: True):
    """Returns cases, as dicts, among which any two options take every pair of values that they can.

    `options` maps each name to its values, whose order does not matter. `allowed` also sees cases that
    lack some options, and must refuse one only if nothing could complete it.
    """
    values = {name: sorted(choices, key=str) for name, choices in options.items()}
    covered, uses, cases = set(), Counter(), []

    def completed(case):
        if not allowed(case):
            return None
        name = next((name for name in values if name not in case), None)
        if name is None:
            return case

        def staleness(value):
            return sum(frozenset([item, (name, value)]) in covered for item in case.items()), uses[
                name, value
            ]

        attempts = (completed(case | {name: value}) for value in sorted(values[name], key=staleness))
        return next(filter(None, attempts), None)

    for first, second in combinations(values, 2):
        for start in ({first: a, second: b} for a in values[first] for b in values[second]):
            if frozenset(start.items()) not in covered and (case := completed(start)):
                cases.append(case)
                covered.update(map(frozenset, combinations(case.items(), 2)))
                uses.update(case.items())
    return cases


def in_turn(name, choices):
    """Returns the choices in an order that only `name` decides, so a new name moves no other's turn."""
    return sorted(choices, key=lambda choice: hashlib.sha256(f"{name} {choice}".encode()).digest())
