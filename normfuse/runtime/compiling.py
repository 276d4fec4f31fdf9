"""Compiles a spec to an object file. This is the only user of the DSL's compiler."""

import logging
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from normfuse.kernels.gemm.spec import GemmSpec
from normfuse.kernels.rowwise.spec import (
    ActivationBackwardSpec,
    FinishSumsSpec,
    RowwiseSpec,
    UnfoldSpec,
)
from normfuse.kernels.sm90.attention.spec import AttentionSpec, BackwardSpec, SweepSpec
from normfuse.kernels.sm90.few_rows.spec import FewRowsSpec
from normfuse.protocol.platform import HOPPER, Platform
from normfuse.runtime.yields import add_yields

if TYPE_CHECKING:
    from normfuse.kernels.common.toolchain import Toolchain

Spec: TypeAlias = (
    GemmSpec
    | FewRowsSpec
    | AttentionSpec
    | BackwardSpec
    | SweepSpec
    | RowwiseSpec
    | UnfoldSpec
    | ActivationBackwardSpec
    | FinishSumsSpec
)
"""It is a frozen dataclass of everything that is compiled into a kernel."""

SYMBOL = "normfuse_kernel"
_SPILLS_ARE_ERRORS = "--ptxas-options '--warn-on-spills --warning-as-error'"
_BASELINES = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}

_log = logging.getLogger("normfuse")
_dsl_lock = threading.RLock()


@contextmanager
def using_dsl() -> Iterator[None]:
    """Surround any import or use of the DSL: it is not thread-safe, and it takes the excepthook."""
    with _dsl_lock:
        hook = sys.excepthook
        try:
            yield
        finally:
            sys.excepthook = hook


def toolchain() -> "Toolchain":
    with using_dsl():
        from normfuse.kernels.common.toolchain import loaded

        return loaded()


def edits_machine_code() -> bool:
    return os.environ.get("NORMFUSE_EDIT_SASS") != "0" and toolchain().is_checked


def platform_of(spec: Spec) -> Platform:
    """Attention exists only for Hopper."""
    return getattr(spec, "platform", HOPPER)


def options_for(spec: Spec) -> str:
    # Unless it is told which `%` to use, DSL 4.9 warns wherever an index might be negative.
    remainders = "" if toolchain().dsl.startswith("4.8.") else " --divmod-semantics=legacy"
    return f"--enable-tvm-ffi --gpu-arch {platform_of(spec).target}{remainders}"


def compile_object(spec: Spec, *, forbid_spills: bool = False) -> bytes:
    """Compile, bypassing the cache. It needs no GPU."""
    # A warning, so that by default the pause of a few seconds comes with its reason.
    _log.warning("normfuse: compiling %s", spec)
    with using_dsl(), tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
        import cutlass.cute as cute

        from normfuse.runtime.entry_points import entry_point

        function, arguments = entry_point(spec)
        options = options_for(spec) + f" {_SPILLS_ARE_ERRORS}" * forbid_spills
        path = Path(folder, "kernel.o")
        compiled = cute.compile(function, *arguments, options=options)
        _target_any_processor(compiled.ir_module)
        compiled.export_to_c(str(path), SYMBOL)
        code = path.read_bytes()
        wants_yields = getattr(spec, "wants_yields", platform_of(spec).is_hopper)
        return add_yields(code) if wants_yields and edits_machine_code() else code


def _target_any_processor(module: Any) -> None:
    """The launcher would be built for this CPU, and the DSL refuses --host-target with TVM-FFI."""
    from cutlass._mlir import ir

    processor, feature = _BASELINES[platform.machine()]
    with module.context:
        for function in module.body.operations:
            if function.operation.name == "llvm.func":
                features = ir.Attribute.parse(f'#llvm.target_features<["{feature}"]>')
                function.attributes["target_cpu"] = ir.StringAttr.get(processor)
                function.attributes["target_features"] = features
