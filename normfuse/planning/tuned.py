"""`tune` stores each decision as a JSON file, which outranks the heuristics.

A *question* names a GPU and a problem. Its *answer* is a config, or `None` for the split route.
"""

import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from normfuse.kernels.sm90.attention.spec import HEAD_SIZES, check_cta_heads
from normfuse.protocol.config import AttentionConfig, FewRowsConfig, GemmConfig
from normfuse.runtime import cache

FORMAT_VERSION = 1

Answer = GemmConfig | AttentionConfig | None
Plan = TypeVar("Plan", bound=Callable[..., object])
_CONFIGS = {"gemm": GemmConfig, "attention": AttentionConfig}
_PROBLEM_FIELDS = {
    "gemm": {"dtype": str, "rows": int, "depth": int, "widths": list},
    "attention": {"dtype": str, "heads": int, "head_size": int, "norms": bool},
}


class Question(NamedTuple):
    gpu: str
    kernel: str
    problem: str
    """It is JSON, with sorted keys."""


class Experiment(NamedTuple):
    """It holds the answers that `tune` is trying, and the options of each question asked."""

    answers: dict[Question, Answer]
    options: dict[Question, Sequence[Answer]]


_experiment: ContextVar[Experiment | None] = ContextVar("experiment", default=None)
_plan_cache_clearers: list[Callable[[], None]] = []
_unsaved: dict[Question, Answer] = {}


def question(gpu: str, kernel: str, problem: Mapping[str, object]) -> Question:
    return Question(gpu, kernel, json.dumps(problem, sort_keys=True))


def ask(asked: Question, options: Callable[[], Sequence[Answer]]) -> list[Any]:
    """Returns a list of the answer, or an empty one."""
    if experiment := _experiment.get():
        if asked not in experiment.options:
            experiment.options[asked] = options()
        return [experiment.answers[asked]] if asked in experiment.answers else []
    answers = stored()
    return [answers[asked]] if asked in answers else []


@contextmanager
def experimenting() -> Iterator[Experiment]:
    """Only the calling thread takes part."""
    experiment = Experiment({}, {})
    token = _experiment.set(experiment)
    try:
        yield experiment
    finally:
        _experiment.reset(token)


def is_experimenting() -> bool:
    return _experiment.get() is not None


def cached_plan(plan: Plan) -> Plan:
    """Caches a function that asks questions. An experiment neither reads nor fills the cache."""
    cached = functools.lru_cache(maxsize=1024)(plan)
    _plan_cache_clearers.append(cached.cache_clear)

    @functools.wraps(plan)
    def wrapper(*arguments: Hashable) -> object:
        return plan(*arguments) if is_experimenting() else cached(*arguments)

    return cast(Plan, wrapper)


def cached_until_plans_change(function: Plan) -> Plan:
    """Caches a function that asks no question."""
    cached = functools.lru_cache(maxsize=1024)(function)
    _plan_cache_clearers.append(cached.cache_clear)
    return cast(Plan, cached)


def forget_plans() -> None:
    for clear in _plan_cache_clearers:
        clear()


def directory() -> Path:
    return cache.directory() / "tuned"


def stored() -> dict[Question, Answer]:
    try:
        return _load(directory())
    except cache.NoFolder:
        return _unsaved


def store(asked: Question, answer: Answer) -> None:
    """This process keeps the answer even if it cannot be written."""
    stored()[asked] = answer
    record = {
        "version": FORMAT_VERSION,
        **asked._asdict(),
        "problem": json.loads(asked.problem),
        "route": "fused" if answer else "split",
        "config": answer
        and {f.name: getattr(answer, f.name) for f in _chosen_fields(type(answer))},
    }
    digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
    try:
        path = directory() / f"v{FORMAT_VERSION}-{digest}.json"
        cache.write_atomically(path, json.dumps(record, indent=1).encode() + b"\n")
    except OSError as error:
        warnings.warn(
            f"normfuse cannot write the tuning ({error}), so only this process is tuned. Set"
            " NORMFUSE_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )


@functools.cache
def _load(folder: Path) -> dict[Question, Answer]:
    answers = {}
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".json")
    except (FileNotFoundError, NotADirectoryError):
        paths = []
    except OSError as error:
        warnings.warn(f"normfuse is ignoring any tunings in {folder}: {error}", stacklevel=2)
        paths = []
    for path in paths:
        try:
            asked, answer = parse(json.loads(path.read_bytes()))
            answers[asked] = answer
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            warnings.warn(f"normfuse is ignoring the tuning in {path}: {error!r}", stacklevel=2)
    return answers


def parse(record: Any) -> tuple[Question, Answer]:
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"its version is {record['version']}; this release reads {FORMAT_VERSION}")
    route, allowed = record["route"], ("fused", "split")[: 1 + (record["kernel"] == "gemm")]
    if route not in allowed:
        raise ValueError(f"its route is {route!r}; allowed: {allowed}")
    kernel, problem = record["kernel"], record["problem"]
    _check_fields("record", record, {"gpu": str, "problem": dict})
    _check_fields("problem", problem, _PROBLEM_FIELDS[kernel])
    config = None
    if route == "fused":
        values = record["config"]
        is_for_few_rows = kernel == "gemm" and isinstance(values, dict) and "cluster_k" in values
        kind = FewRowsConfig if is_for_few_rows else _CONFIGS[kernel]
        _check_fields("config", values, {f.name: type(f.default) for f in _chosen_fields(kind)})
        config = kind(**values)
    elif record.get("config") is not None:
        raise ValueError("its route is 'split', which takes no config")
    if isinstance(config, AttentionConfig):
        if problem["head_size"] not in HEAD_SIZES:
            raise ValueError(f"its head_size is {problem['head_size']}; allowed: {HEAD_SIZES}")
        check_cta_heads(config, problem["heads"], problem["head_size"], problem["norms"])
    elif problem["rows"].bit_count() != 1:
        raise ValueError(f"its problem has {problem['rows']} rows; it must be a power of two")
    return question(record["gpu"], kernel, problem), config


def _chosen_fields(kind: type[GemmConfig | AttentionConfig]) -> list[dataclasses.Field[object]]:
    return [field for field in dataclasses.fields(kind) if field.init]


def _check_fields(name: str, values: object, types: Mapping[str, type]) -> None:
    for field, kind in types.items():
        if not isinstance(values, dict) or type(values.get(field)) is not kind:
            raise ValueError(f"its {name} needs {field!r}, of type {kind.__name__}")
