"""Says whether someone's result is right, and if not, why."""

from nvfp4._explain.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
