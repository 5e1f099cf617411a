"""Kernels for CPUs, which LLVM compiles for the vector instructions of the host as it starts."""
