"""The tensor types of GGUF that Baton reads, by name. It needs no torch."""

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_EXPANDED = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4"
# By type, the bits that a weight takes on a GPU. 16 or 32 weights share 32 bits of scale.
WIDENED = {"Q2_K": 6, "Q3_K": 6, "IQ4_NL": 9, "IQ4_XS": 9} | dict.fromkeys(_EXPANDED.split(), 16)
TYPES: dict[str, float] = {
    **dict.fromkeys(FLOATS, 16),
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K"), 5),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K"), 6),
    "Q6_K": 8,
    "Q8_0": 9,
    "MXFP4": 4.25,
    **WIDENED,
}
