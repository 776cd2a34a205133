"""The helper that chooses cases covers what it promises."""

from itertools import combinations, product

from tests.pairs import all_pairs, in_turn

OPTIONS = {"a": range(5), "b": "wxyz", "c": (None, 1.5, "c"), "d": (False, True), "e": (False, True)}


def pairs_in(cases):
    return {frozenset(pair) for case in cases for pair in combinations(case.items(), 2)}


def allowed(case):
    """The two rules together forbid a=0 with e=True, which neither says alone."""
    return (case.get("a"), case.get("d")) != (0, False) and not (case.get("d") and case.get("e"))


def test_a_few_allowed_cases_hold_every_pair_of_the_product():
    whole = [dict(zip(OPTIONS, values, strict=True)) for values in product(*OPTIONS.values())]
    whole, cases = list(filter(allowed, whole)), all_pairs(OPTIONS, allowed)
    assert all(case in whole for case in cases)
    assert pairs_in(cases) == pairs_in(whole)
    assert len(cases) <= 25 < len(whole)


def test_the_order_of_values_changes_nothing():
    assert all_pairs({name: values[::-1] for name, values in OPTIONS.items()}) == all_pairs(OPTIONS)
    assert in_turn("name", "abcd") == in_turn("name", "dcba")


def test_names_take_different_turns():
    assert {in_turn(name, "abcd")[0] for name in range(40)} == set("abcd")
