"""This is `python -m normfuse`."""

import argparse
import importlib.metadata
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

import normfuse
from normfuse.compiler.text_table import aligned
from normfuse.launch.devices import hardware_of, reason_for_torch
from normfuse.ops.dispatch.explaining import explain
from normfuse.planning import tuned
from normfuse.runtime import cache
from normfuse.tools import named_calls
from normfuse.tools.checkup import check_every_op
from normfuse.tools.precompile import precompile

_ROW_COUNTS = [2**power for power in range(21)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m normfuse")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show versions, GPUs and the cache").set_defaults(run=_info)

    command = commands.add_parser("check", help="prove and time every op on this machine's GPU")
    command.set_defaults(run=_check)

    command = commands.add_parser(
        "precompile", help="fill the cache for named shapes; needs no GPU"
    )
    command.add_argument(
        "calls",
        nargs="+",
        metavar="call",
        help="such as \"linear_norm(bf16[M, 1024], bf16[512, 1024], norm='layer')\", where M stands"
        " for any row count; or @FILE, with one on each line",
    )
    command.add_argument(
        "--training",
        action="store_true",
        help="a step with gradients for all tensors, not inference",
    )
    command.set_defaults(run=_precompile)

    command = commands.add_parser("cache", help="list or clear the compiled kernels")
    actions = command.add_subparsers(required=True, metavar="action")
    actions.add_parser("list", help="show each kernel").set_defaults(run=_list)
    actions.add_parser("clear", help="delete the kernels, and nothing else").set_defaults(
        run=_clear
    )

    try:
        options = parser.parse_args(_expanded(sys.argv[1:] if arguments is None else arguments))
        options.run(options)
    except OSError as error:
        sys.exit(f"normfuse: {error}")


def _expanded(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments with the lines of the file in the place of each `@FILE`."""
    expanded = []
    for argument in arguments:
        if not argument.startswith("@"):
            expanded.append(argument)
            continue
        try:
            lines = Path(argument[1:]).read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            sys.exit(f"normfuse cannot read {argument[1:]}, which must be saved as UTF-8: {error}")
        expanded += _expanded([line.strip() for line in lines] or [""])
    return expanded


def _info(_: argparse.Namespace) -> None:
    rows = [("normfuse", normfuse.__version__), ("Python", platform.python_version())]
    for package in ("torch", "nvidia-cutlass-dsl", "apache-tvm-ffi"):
        try:
            rows.append((package, importlib.metadata.version(package)))
        except importlib.metadata.PackageNotFoundError:
            rows.append((package, "not installed"))
    for index in range(torch.cuda.device_count()):
        if reason := reason_for_torch(torch.device("cuda", index), torch.bfloat16):
            rows.append((f"GPU {index}", f"{reason}, so the ops run in PyTorch"))
        else:
            gpu = hardware_of(index)
            rows.append(
                (f"GPU {index}", f"{gpu.name}, {gpu.capacity(1)} SMs: the kernels run here")
            )
    if not torch.cuda.device_count():
        rows.append(("GPU", "none, so the ops run in PyTorch"))
    try:
        rows.append(("Cache", _summary(list(cache.entries()))))
        rows.append(("Tuned", f"{len(tuned.stored())} decisions in {tuned.directory()}"))
    except OSError as error:
        rows.append(("Cache", f"unusable: {error}"))
    print(aligned(rows))


def _check(_: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("normfuse has nothing to check: PyTorch finds no GPU", file=sys.stderr)
        sys.exit(2)
    checkup = check_every_op(torch.device("cuda", torch.cuda.current_device()))
    print(checkup)
    if wrong := [row.name for row in checkup.rows if not row.accuracy.is_within_rule]:
        sys.exit(f"normfuse gave a wrong result: {'; '.join(wrong)}")


def _precompile(options: argparse.Namespace) -> None:
    texts = [text for text in options.calls if text.strip() and not text.lstrip().startswith("#")]
    if not texts:
        sys.exit("normfuse has nothing to precompile: there are only blank lines and comments")
    for text in texts:  # All are checked before any takes seconds to compile.
        try:
            op, args, kwargs = named_calls.parse(text, 1, options.training)
            explain(op, *args, **kwargs | {"config": None} if "config" in kwargs else kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            sys.exit(f"normfuse cannot precompile {text}: {error}")
    for text in texts:
        kernels = set()
        for rows in _ROW_COUNTS:
            op, args, kwargs = named_calls.parse(text, rows, options.training)
            try:
                with warnings.catch_warnings(action="error", category=cache.NotStored):
                    kernels |= set(precompile(op, *args, **kwargs))
            except cache.NotStored as error:
                sys.exit(str(error))
            except (TypeError, ValueError) as error:
                sys.exit(f"normfuse cannot precompile {text}: {error}")
        if not kernels:
            sys.exit(f"{text} needs no kernel: they take bf16 or fp16, and heads of 32, 64 or 128")
        print(f"{len(kernels)} kernels for {text}")
    print(_summary(list(cache.entries())))


def _list(_: argparse.Namespace) -> None:
    entries = sorted(cache.entries(), key=lambda entry: entry.description)
    if entries:
        print(aligned([(e.path.name, f"{e.size // 1000} kB", e.description) for e in entries]))
    print(_summary(entries))


def _clear(_: argparse.Namespace) -> None:
    entries = list(cache.entries())
    for entry in entries:
        entry.path.unlink(missing_ok=True)
    print(f"Removed {_summary(entries)}")


def _summary(entries: Sequence[cache.Entry]) -> str:
    megabytes = sum(entry.size for entry in entries) / 1e6
    return f"{len(entries)} kernels, {megabytes:.1f} MB, in {cache.directory()}"
