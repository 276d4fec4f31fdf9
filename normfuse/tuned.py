"""What `tune` has found, one JSON file for each decision, which outranks the heuristics.

A *question* names a GPU and a problem. Its *answer* is a config, or `None` for the split route.
"""

import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from normfuse import cache
from normfuse.config import AttentionConfig, GemmConfig

FORMAT_VERSION = 1

Answer = GemmConfig | AttentionConfig | None
_CONFIGS = {"gemm": GemmConfig, "attention": AttentionConfig}


class Question(NamedTuple):
    gpu: str
    kernel: str
    problem: str
    """As JSON, with sorted keys."""


class Experiment(NamedTuple):
    """While `tune` runs: the answers that it is trying, and the options of each question asked."""

    answers: dict[Question, Answer]
    options: dict[Question, Sequence[Answer]]


_experiments: list[Experiment] = []


def question(gpu: str, kernel: str, problem: Mapping[str, Any]) -> Question:
    return Question(gpu, kernel, json.dumps(problem, sort_keys=True))


def ask(asked: Question, options: Callable[[], Sequence[Answer]]) -> list[Any]:
    """A list of the answer, or an empty one."""
    for experiment in _experiments:
        if asked not in experiment.options:
            experiment.options[asked] = options()
        return [experiment.answers[asked]] if asked in experiment.answers else []
    answers = stored()
    return [answers[asked]] if asked in answers else []


@contextmanager
def experimenting() -> Iterator[Experiment]:
    _experiments.append(Experiment({}, {}))
    try:
        yield _experiments[-1]
    finally:
        _experiments.pop()


def directory() -> Path:
    return cache.directory() / "tuned"


def stored() -> dict[Question, Answer]:
    return _load(directory())


def store(asked: Question, answer: Answer) -> None:
    """This process keeps the answer even if it cannot be written."""
    stored()[asked] = answer
    record = {
        "version": FORMAT_VERSION,
        **asked._asdict(),
        "problem": json.loads(asked.problem),
        "route": "fused" if answer else "split",
        "config": answer and dataclasses.asdict(answer),
    }
    digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
    path = directory() / f"v{FORMAT_VERSION}-{digest}.json"
    try:
        cache.write_atomically(path, json.dumps(record, indent=1).encode() + b"\n")
    except OSError as error:
        warnings.warn(
            f"normfuse cannot write {path} ({error.strerror}), so only this process is tuned. Set"
            " NORMFUSE_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )


@functools.cache
def _load(folder: Path) -> dict[Question, Answer]:
    answers = {}
    for path in sorted(folder.glob("*.json")):
        try:
            asked, answer = _parse(json.loads(path.read_bytes()))
            answers[asked] = answer
        except (OSError, ValueError, KeyError, TypeError) as error:
            warnings.warn(f"normfuse is ignoring the tuning in {path}: {error!r}", stacklevel=2)
    return answers


def _parse(record: Any) -> tuple[Question, Answer]:
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"its version is {record['version']}; this release reads {FORMAT_VERSION}")
    route, allowed = record["route"], ("fused", "split")[: 1 + (record["kernel"] == "gemm")]
    if route not in allowed:
        raise ValueError(f"its route is {route!r}; allowed: {allowed}")
    config = _CONFIGS[record["kernel"]](**record["config"]) if route == "fused" else None
    return question(str(record["gpu"]), record["kernel"], record["problem"]), config
