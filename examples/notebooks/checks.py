"""Compare an exercise with its solution on seeded random inputs, and give a hint if it is wrong.

A hint names a mistake only if the answer matches that mistake on every input.
"""

import copy
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import solutions
from numpy.typing import ArrayLike

type Exercise = Callable[..., Any]
type Hints = Iterator[str]  # A check yields a hint for each thing that is wrong, the most basic first.

CASE_COUNT, SAMPLE_COUNT = 20, 20_000
MAX_Z_SCORE = 5  # A right answer's frequency is this many standard errors out about once in two million tries.
_AXIS_HINT = "Work on each row by itself, with axis=1. A row is one state, and a column is one action."
_TERMINAL_HINT = "Nothing follows a terminal state, so the target there is the reward alone."
_OVERFLOW_HINT = "exp overflows on large values. Subtract each row's own maximum from it first."
_ERROR_HINTS = {  # By a pattern in the error's message.
    "broadcast|shape mismatch": "Two shapes differ. Check each axis= and keepdims=: axis=1 gives a value per row.",
    "same number of dimensions": "One array lacks an axis. array[None] adds one at the front.",
    "truth value": "`if`, `and` and `not` take one value. For an array, use np.where, & and ~.",
    "NaN": _OVERFLOW_HINT,
}


def check(exercise: Exercise) -> Exercise:
    """Print whether the exercise is solved. Return it if so, and otherwise the solution, so the notebook can go on."""
    name = exercise.__name__
    if name not in _CHECKS:
        raise ValueError(f"exercise must be a function named one of {list(_CHECKS)}, got {name!r}.")
    if exercise is getattr(solutions, name):
        print(f"{name} is the solution at present. Run the cell with your own version again, and then this one.")
        return exercise
    try:
        with np.errstate(all="ignore"):
            hint = next(_CHECKS[name](exercise), None)
    except NotImplementedError:
        hint = "Replace `raise NotImplementedError` with your own code."
    except Exception as error:
        hint = _describe_error(error, exercise)
    if hint is None:
        print(f"Passed: {name} is right.")
        return exercise
    print(f"Not yet: {hint}\nUntil it passes, the cells below use the {name} in solutions.py.")
    return getattr(solutions, name)


def _describe_error(error: Exception, exercise: Exercise) -> str:
    message = f"{type(error).__name__}: {str(error).strip()}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == exercise.__code__.co_filename
    ]
    if not frames:
        return f"Check your function's parameters, and the type and shape of its result. Using it raised {message}"
    hints = [hint for pattern, hint in _ERROR_HINTS.items() if re.search(pattern, message)]
    return "\n".join([f"Line {frames[-1].lineno}, `{frames[-1].line}`, raised {message}", *hints])


def _make_rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _is_equal(actual: ArrayLike | None, expected: ArrayLike | None) -> bool:
    if actual is None or expected is None:
        return actual is expected
    return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, rtol=1e-5, atol=1e-6)


def _format_value(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    return str((value.astype(float).round(4) if value.dtype.kind == "f" else value).tolist())


def _compare_with_solution(exercise: Exercise, cases: Sequence[tuple], mistakes: Mapping[str, Exercise]) -> Hints:
    """Check a function of its arguments alone. ``mistakes`` has a wrong answer for each hint."""
    solution = getattr(solutions, exercise.__name__)
    results = [exercise(*copy.deepcopy(case)) for case in cases]
    mismatches = [
        (case, result) for case, result in zip(cases, results, strict=True) if not _is_equal(result, solution(*case))
    ]
    if not mismatches:
        return
    for hint, mistake in mistakes.items():
        if all(_is_equal(result, mistake(*case)) for case, result in zip(cases, results, strict=True)):
            yield hint
    case, result = mismatches[0]
    arguments = zip(solution.__code__.co_varnames, map(_format_value, case), strict=False)
    yield (
        f"With {', '.join(f'{name}={value}' for name, value in arguments)}, the result should be "
        f"{_format_value(solution(*case))}, and yours is {_format_value(result)}."
    )


def _check_indices(result: object, length: int, stop: int) -> Hints:
    array = np.asarray(result)
    if array.shape != (length,):
        yield f"Return {length} integers here, of shape ({length},), and not {getattr(result, 'shape', result)!r}."
    elif array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= stop:
        yield f"Return integers from 0 to {stop - 1}. Yours are {array.dtype}, from {array.min()} to {array.max()}."


def _matches_probabilities(values: ArrayLike, probabilities: np.ndarray) -> bool:
    counts = np.bincount(np.ravel(values), minlength=len(probabilities))
    expected = counts.sum() * probabilities
    return bool((abs(counts - expected) <= MAX_Z_SCORE * np.sqrt(expected * (1 - probabilities) + 1)).all())


def _check_rng_use(call: Callable[[np.random.Generator], object]) -> Hints:
    rng = _make_rng()
    first, second = call(rng), call(rng)
    if np.array_equal(first, second) or not np.array_equal(first, call(_make_rng())):  # type: ignore[arg-type]
        yield "Sample all your random numbers from `rng`, so that the seed decides the run."


def _check_policy(
    choose: Exercise, settings: Sequence[float], get_probabilities: Callable[[np.ndarray, float], np.ndarray], name: str
) -> Hints:
    """Check how often each action is chosen, in batches in which two random rows of Q-values alternate."""
    rng = _make_rng()
    for n_actions, setting in zip(itertools.cycle([3, 5, 2]), settings):
        rows = rng.normal(size=(2, n_actions))
        actions = choose(np.tile(rows, (SAMPLE_COUNT // 2, 1)), setting, rng)
        yield from _check_indices(actions, SAMPLE_COUNT, n_actions)
        for row, chosen in zip(rows, np.reshape(actions, (-1, 2)).T, strict=True):
            if not _matches_probabilities(chosen, expected := get_probabilities(row, setting)):
                suffix = (
                    " Every copy of the row got the same action. Sample for each row separately."
                    if len(set(chosen)) == 1 and expected.max() < 1
                    else ""
                )
                actual = np.bincount(chosen, minlength=n_actions) / len(chosen)
                yield (
                    f"For the row {_format_value(row)} and {name}={setting}, the actions should have the probabilities "
                    f"{expected.round(2)}. Yours have {actual.round(2)}.{suffix}"
                )
    yield from _check_rng_use(lambda rng: choose(np.zeros((50, 3)), 1.0, rng))


def _check_epsilon_greedy(choose: Exercise) -> Hints:
    q = _make_rng().normal(size=(7, 4))
    if not _is_equal(choose(q.copy(), 0.0, _make_rng()), q.argmax(axis=1)):
        yield "With epsilon=0, every action must be greedy. Check the comparison with epsilon, and argmax's axis=1."

    def get_probabilities(row: np.ndarray, epsilon: float) -> np.ndarray:
        return epsilon / len(row) + (1 - epsilon) * (row == row.max())

    yield from _check_policy(choose, [0.3, 0.8, 0.1, 1.0], get_probabilities, "epsilon")


def _check_softmax_actions(choose: Exercise) -> Hints:
    def get_probabilities(row: np.ndarray, temperature: float) -> np.ndarray:
        return np.exp(row / temperature) / np.exp(row / temperature).sum()

    yield from _check_policy(choose, [2.0, 0.7, 0.4], get_probabilities, "temperature")
    # Each row has two equal best actions, and the rows are too far apart to share a maximum.
    actions = choose(np.tile([[90.0, 100, 100], [-110, -100, -100]], (1_000, 1)), 0.01, _make_rng())
    if not _matches_probabilities(actions, np.array([0, 0.5, 0.5])):
        yield _OVERFLOW_HINT


def _make_transitions(network_count: int) -> list[tuple]:
    """Return arguments for a target: rewards, each network's Q-values, termination flags and gamma."""
    rng, cases = _make_rng(), []
    for size in range(2, 2 + CASE_COUNT):
        rewards, terminated = rng.integers(-9, 10, size).astype(float), rng.permutation(size) < size / 3
        q_values = rng.normal(0, 9, (network_count, size, rng.integers(2, 6))).round(3)
        cases.append((rewards, *q_values, terminated, round(rng.uniform(0.55, 0.99), 2)))
    return cases


def _check_td_targets(compute_targets: Exercise) -> Hints:
    mistakes = {
        _TERMINAL_HINT: lambda rewards, q, _, gamma: rewards + gamma * q.max(1),
        "You bootstrap only where the episode terminated. Invert that.": lambda rewards, q, terminated, gamma: (
            rewards + gamma * q.max(1) * terminated
        ),
        "Multiply the next value by gamma.": lambda rewards, q, terminated, _: rewards + q.max(1) * ~terminated,
        "The reward counts even when the episode terminates.": lambda rewards, q, terminated, gamma: (
            (rewards + gamma * q.max(1)) * ~terminated
        ),
        _AXIS_HINT: lambda rewards, q, terminated, gamma: rewards + gamma * q.max() * ~terminated,
        "Q-learning takes the best next action's value, not the mean.": lambda rewards, q, terminated, gamma: (
            rewards + gamma * q.mean(1) * ~terminated
        ),
    }
    yield from _compare_with_solution(compute_targets, _make_transitions(1), mistakes)


def _check_double_targets(compute_targets: Exercise) -> Hints:
    solution: Exercise = solutions.double_targets
    mistakes = {
        "That is the plain target. Let online_q select the action, with argmax.": lambda rewards, _, target_q, *rest: (
            solution(rewards, target_q, target_q, *rest)
        ),
        "The online network only selects. Read the action's value from target_q.": lambda rewards, online_q, _, *rest: (
            solution(rewards, online_q, online_q, *rest)
        ),
        "The networks are swapped: online_q selects, and target_q evaluates.": lambda rewards, first, second, *rest: (
            solution(rewards, second, first, *rest)
        ),
        _TERMINAL_HINT: lambda *case: solution(*case[:3], np.zeros_like(case[3]), case[4]),
        "Multiply the next value by gamma.": lambda *case: solution(*case[:4], 1.0),
    }
    yield from _compare_with_solution(compute_targets, _make_transitions(2), mistakes)


def _check_replay_indices(sample: Exercise) -> Hints:
    rng = _make_rng()
    for n_stored, size in (100, 10), (1_000, 64), (37, 5):
        batches = [sample(n_stored, size, rng) for _ in range(SAMPLE_COUNT // size)]
        for batch in batches:
            yield from _check_indices(batch, size, n_stored)
        if np.mean(np.diff(batches) == 1) > 0.5:
            yield "Your batches are runs of consecutive transitions, which are alike. Sample each index on its own."
        if not _matches_probabilities(batches, np.full(n_stored, 1 / n_stored)):
            yield "Every stored transition, from 0 to n_stored - 1, should be as likely as any other."
    yield from _check_rng_use(lambda rng: sample(1_000, 64, rng))


def _check_pretend_study(pretend_study: Exercise) -> Hints:
    rng = _make_rng()
    for sizes, n_seeds in ((9, 6), 3), ((4, 4), 2), ((3, 7), 20):
        first, second = rng.normal(50, 10, sizes[0]), rng.normal(20, 5, sizes[1])
        try:
            gaps = np.array([pretend_study(first, second, n_seeds, rng) for _ in range(4_000)], float)
        except ValueError as error:
            if "larger sample" not in str(error):
                raise
            gaps = np.full(4_000, first.mean() - second.mean())
        std = np.sqrt((first.var() + second.var()) / n_seeds)
        if gaps.shape != (4_000,) or not abs(gaps.mean() - first.mean() + second.mean()) < 0.1 * std:
            yield "Return one number: the mean of a sample of the first scores, less that of a sample of the second."
        if not np.isclose(gaps.std(), std, rtol=0.06):
            yield "Sample n_seeds scores from each, separately and with replacement, as rng.choice does by default."
    yield from _check_rng_use(lambda rng: pretend_study(first, second, 20, rng))


def _check_mistaken_flags(get_flags: Exercise) -> Hints:
    yield from _compare_with_solution(get_flags, list(itertools.product([False, True], repeat=2)), {})


def _check_repaired_flags(get_flags: Exercise) -> Hints:
    endings = (False, False), (True, False), (False, True)
    cases = [(*flags, steps, limit) for limit in (200, 30) for steps in (7, limit - 1) for flags in endings]
    cases += [(True, False, limit, limit) for limit in (200, 30)]
    yield from _compare_with_solution(get_flags, cases, {})


def _check_hidden_limit(find_limit: Exercise) -> Hints:
    rng, cases = _make_rng(), []
    for terminated_count, truncated_count in itertools.product([5, 4, 0, 6, 11], [0, 3]):
        limit, longest_count = rng.integers(20, 99), terminated_count + truncated_count
        lengths = np.array([9] * 15 + [limit - 1] + [limit] * longest_count)
        order = rng.permutation(len(lengths))
        cases.append((lengths[order], (np.arange(len(lengths)) < 16 + terminated_count)[order]))
    mistakes = {
        "Truncated episodes are reported correctly. Count only those that were terminated.": lambda lengths, _: (
            solutions.hidden_limit(lengths, np.full(len(lengths), True))
        ),
        "Look at the longest length, not the commonest: no episode gets past a time limit.": lambda *_: 9,
        "Some episode is always the longest. Return None unless 5 or more were terminated at that length.": (
            lambda lengths, _: lengths.max()
        ),
    }
    yield from _compare_with_solution(find_limit, cases, mistakes)


def _check_layer_norm(normalize: Exercise) -> Hints:
    rng = _make_rng()
    cases = [(rng.normal(5, scale, (size, size + 1)),) for size, scale in enumerate([3, 0.5, 0.003, 0], 2)]

    def subtract_mean(x: np.ndarray) -> np.ndarray:
        return x - x.mean(axis=1, keepdims=True)

    mistakes = {
        "Use each row's own mean and variance, with axis=1. Over the batch it would be BatchNorm.": lambda x: (
            solutions.layer_norm(x.T).T
        ),
        "Add the 1e-5 to the variance, inside the square root.": lambda x: (
            subtract_mean(x) / (x.std(1)[:, None] + 1e-5)
        ),
        "Use the variance with ddof=0.": lambda x: subtract_mean(x) / np.sqrt(x.var(1, ddof=1)[:, None] + 1e-5),
    }
    if np.isnan(normalize(np.ones((2, 3)))).any():
        yield "A row whose units are all equal has no variance. That is what the 1e-5 is for."
    yield from _compare_with_solution(normalize, cases, mistakes)


def _make_frames(count: int) -> np.ndarray:
    return _make_rng().permutation(4 * count).astype(np.uint8).reshape(count, 2, 2)


def _check_append_frame(append: Exercise) -> Hints:
    cases = [(frames[:-1], frames[-1]) for frames in map(_make_frames, [3, 4, 5])]
    mistakes: dict[str, Exercise] = {
        "The stack must keep its length. Drop stack[0].": lambda stack, frame: [*stack, frame],
        "Drop the oldest frame, stack[0], and not the newest.": lambda stack, frame: [*stack[:-1], frame],
        "The newest frame goes at the end.": lambda stack, frame: [frame, *stack[:-1]],
    }
    stack, frame = copy.deepcopy(cases[-1])
    append(stack, frame)
    if not _is_equal(stack, cases[-1][0]):
        yield "Leave `stack` unchanged, and return a new array. The old stack is still the transition's observation."
    yield from _compare_with_solution(append, cases, mistakes)


def _check_rebuild_stack(rebuild: Exercise) -> Hints:
    cases = [(_make_frames(count), index, size) for count, size in [(4, 2), (5, 3), (7, 4)] for index in range(count)]
    mistakes = {
        "A negative index wraps around to the episode's end. Clip it to 0.": lambda frames, index, size: frames[
            np.arange(index - size + 1, index + 1)
        ],
        "The stack ends with frames[index] itself.": lambda frames, index, size: solutions.rebuild_stack(
            frames, index - 1, size
        ),
        "Put the oldest frame first.": lambda *case: solutions.rebuild_stack(*case)[::-1],
    }
    yield from _compare_with_solution(rebuild, cases, mistakes)


_CHECKS: dict[str, Callable[[Exercise], Hints]] = {
    "epsilon_greedy": _check_epsilon_greedy,
    "td_targets": _check_td_targets,
    "replay_indices": _check_replay_indices,
    "pretend_study": _check_pretend_study,
    "double_targets": _check_double_targets,
    "mistaken_flags": _check_mistaken_flags,
    "hidden_limit": _check_hidden_limit,
    "repaired_flags": _check_repaired_flags,
    "layer_norm": _check_layer_norm,
    "softmax_actions": _check_softmax_actions,
    "append_frame": _check_append_frame,
    "rebuild_stack": _check_rebuild_stack,
}
