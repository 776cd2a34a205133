"""The one way in which a public function runs: as a replay of an earlier call, or checked and in a Memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nvfp4._backends.signatures import Repeats, read, read_one
from nvfp4._core.call import Call
from nvfp4._core.interop import Origin
from nvfp4._core.weights import PackedWeights

_without_weights = Repeats()


class Job(NamedTuple):
    """A checked call.

    Attributes:
        origin: the library and device of x.
        work: does the call in a Memory, or in None if no kernel runs, and returns its results.
    """

    origin: Origin
    stream: int | None
    weights: tuple[PackedWeights, ...]
    work: Callable[[Any], list[Any]]


def job_of(call: Call, w: PackedWeights) -> Job:
    return Job(call.origin, call.stream, (w,), lambda memory: w._run(memory, call))


def _open(job: Job) -> Any:
    if job.weights:
        return job.weights[0]._open(job.origin, job.stream)
    if job.origin.device is None:
        return None
    from nvfp4._backends.gpu.memory import memory_for

    return memory_for(job.origin, job.stream)


def run(job: Job) -> list[Any]:
    memory = _open(job)
    if memory is None:
        return job.work(None)
    with memory:
        return job.work(memory)


def perform(
    check: Callable[..., Job],
    weights: tuple[Any, ...],
    operands: dict[str, Any],
    options: dict[str, Any],
    stream: Any,
    out: Any = None,
) -> list[Any]:
    """Replays a call like an earlier one, and checks and runs any other.

    The arguments come in dicts, since passing keywords on would take a tenth of a replayed call's time.

    Args:
        check: takes the weights, and then all the others by name.
        operands: the arguments that may be arrays or QuantizedTensors.
        options: those that should be constants.
    """
    repeats = getattr(weights[0], "_repeats", None) if weights else _without_weights
    arguments = repeats and read(check, weights, operands, options, out)
    if arguments:
        assert repeats is not None
        recording = repeats.recordings.get(arguments.signature)
        if recording and (results := recording.replay(arguments, weights, stream)):
            return results
    given = {} if out is None else {"out": out}
    job = check(*weights, **operands, **options, **given, stream=stream)
    if not arguments or job.origin.device is None:
        return run(job)
    from nvfp4._backends.gpu.replay import record

    assert repeats is not None
    results, recording = record(_open(job), job.work, arguments)
    if recording:
        repeats.add(arguments.signature, recording)
    return results


def perform_on(check: Callable[..., Job], weights: tuple[Any, ...], x: Any, **options: Any) -> list[Any]:
    """Does what `perform` does, for a module, whose only operand is x and whose stream is the current one."""
    if arguments := read_one(check, weights, x, tuple(options.values())):
        recording = weights[0]._repeats.recordings.get(arguments.signature)
        if recording and (results := recording.replay(arguments, weights, None)):
            return results
    return perform(check, weights, {"x": x}, options, None)
