"""Every Triton kernel compiles for the cards that are supported. This needs no card."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests import ROOT

# The most shared memory that one program may have, from the CUDA programming guide and
# AMD's for the MI300.
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, "gfx942": 64}


@pytest.mark.slow
@pytest.mark.usefixtures("triton_twins")
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_kernels_compile_fit_and_need_no_variant_after_warm_up(architecture):
    # Its own process, because Triton chooses between compiler and interpreter on import.
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline_compiler", str(architecture)],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    variants = [json.loads(line) for line in result.stdout.splitlines()]
    assert [v for v in variants if v["shared"] > SHARED_KIB[architecture] * 1024] == []
    assert [v for v in variants if v["late"]] == []

    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*_triton.py"))
    launched = set(re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE))
    if architecture != 90:
        launched -= {"_multiply_few", "_multiply_many", "_quantize"}  # cuBLAS, and no W8A8
    if architecture not in (80, 89, 90):  # --deterministic is refused
        launched -= {"_attend_in_order", "_join", "_multiply_any", "_log_softmax"}
    assert {variant["name"] for variant in variants} == launched
