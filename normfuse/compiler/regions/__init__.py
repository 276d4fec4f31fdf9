"""After autograd, each GEMM absorbs the operations that follow it."""
