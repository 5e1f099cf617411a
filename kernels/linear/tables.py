"""The sixteen values that 4-bit codes stand for, where they are not the integers.

On a GPU such a matrix is `Packed`, with its table's name as its kind. A table has no zero points,
so a word of scales serves two slabs.
"""

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BNB_FP4 = tuple(each / 12 for each in (0, 0.0625, 8, 12, 4, 6, 2, 3))

TABLES: dict[str, tuple[float, ...]] = {
    # A sign, two bits of exponent and one of mantissa, as in MXFP4 and NVFP4.
    "fp4": (*_E2M1, *(-each for each in _E2M1)),
    # What bitsandbytes calls FP4. Its order and its least magnitude differ.
    "bnb_fp4": (*_BNB_FP4, *(-each for each in _BNB_FP4)),
    # NormalFloat: quantiles of a normal distribution (Dettmers et al., QLoRA, appendix E).
    "nf4": (
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ),
}
