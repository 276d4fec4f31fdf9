"""This is the compiler that the DSL has loaded.

It picks the CUDA 12 or 13 one to suit the driver.
"""

from typing import NamedTuple

import cutlass


class Toolchain(NamedTuple):
    dsl: str
    cuda: str

    @property
    def is_checked(self) -> bool:
        """It says whether its machine code was checked for overwritten operands, and run with
        yields.
        """
        return self.dsl in ("4.8.0", "4.8.1", "4.9.0", "4.9.1") and self.cuda == "13.4"


def loaded() -> Toolchain:
    cuda = cutlass.CUDA_VERSION
    return Toolchain(cutlass.__version__, f"{cuda.major}.{cuda.minor}")
