"""A few lines of C in place of the CUDA driver, for the real `cuda-bindings` to call."""

import importlib.util
import shutil
import subprocess
import sys

import pytest

from tests import ROOT
from tests.support.cluster import clean_environment

needs_bindings = pytest.mark.skipif(
    not (
        shutil.which("cc")
        and importlib.util.find_spec("cuda")
        and importlib.util.find_spec("cuda.bindings")
    ),
    reason="needs cuda-bindings and a C compiler",
)

# It has two cards. Every allocation is 4096 bytes at a multiple of that. A handle holds the
# allocation's address at its end, and opening it maps the allocation 2**40 higher.
# The calls for virtual memory print what they were asked.
_SOURCE = """
#include <stdio.h>
#include <string.h>
typedef unsigned long long address;
typedef struct { unsigned char bytes[56]; address base; } handle;
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int card) { *device = card + 1; return 0; }
int cuDeviceTotalMem(size_t *size, int device) { *size = device * 40e9; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 124 && device == 2; return 0;  // only the second card has dma-buf
}
int cuMemGetAddressRange(address *base, size_t *size, address at) {
    *base = at / 4096 * 4096; *size = 4096; return 0;
}
int cuIpcGetMemHandle(handle *made, address base) {
    for (int i = 0; i < 56; i++) made->bytes[i] = i * 5;
    made->base = base; return base % 4096 ? 1 : 0;
}
int cuIpcOpenMemHandle(address *base, handle given, unsigned flags) {
    *base = given.base + (1ULL << 40); return flags == 1 && given.bytes[51] == 255 ? 0 : 400;
}
int cuIpcCloseMemHandle(address base) { return base >> 40 ? 0 : 1; }
int cuMemGetAllocationGranularity(size_t *page, int *kind, int least) { *page = 4096; return 0; }
int cuMemAddressReserve(address *base) { *base = 65536; return 0; }
int cuMemCreate(address *made, size_t size, int *kind) {
    *made = 5; printf("create %zu on %d\\n", size, kind[3]); return kind[0] != 1 || kind[2] != 1;
}
int cuMemMap(address base, size_t size, size_t offset, address memory) {
    printf("map %llu %zu\\n", base, size); return offset || memory != 5;
}
int cuMemRelease(address memory) { puts("release"); return memory != 5; }
int cuMemSetAccess(address base, size_t size, int *access, size_t count) {
    printf("allow %d\\n", access[1]); return access[0] != 1 || access[2] != 3 || count != 1;
}
int cuMemUnmap(address base, size_t size) { printf("unmap %llu %zu\\n", base, size); return 0; }
#define FIND(f) if (!strcmp(name, #f)) *found = f;
int cuGetProcAddress_v2(const char *name, void **found, int version, address flags, void *status) {
    *found = 0;
    FIND(cuInit) FIND(cuDeviceGetCount) FIND(cuDeviceGet) FIND(cuDeviceTotalMem)
    FIND(cuMemGetAddressRange) FIND(cuIpcGetMemHandle) FIND(cuIpcOpenMemHandle)
    FIND(cuIpcCloseMemHandle) FIND(cuDeviceGetAttribute)
    FIND(cuMemGetAllocationGranularity) FIND(cuMemAddressReserve) FIND(cuMemCreate)
    FIND(cuMemMap) FIND(cuMemRelease) FIND(cuMemSetAccess) FIND(cuMemUnmap)
    return 0;
}
"""


def run_with_driver(folder, script, status=0):
    """Runs Python code with the fake driver, whose `cuInit` returns `status`. Gives its output."""
    compiler = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-"]
    subprocess.run([*compiler, "-o", folder / "libcuda.so.1"], input=_SOURCE, text=True, check=True)
    env = clean_environment(LD_LIBRARY_PATH=str(folder))
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)
    return (ended.stdout + ended.stderr).strip()
