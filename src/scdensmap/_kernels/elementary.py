"""Logarithms and powers of SIMD vectors. The libm functions would be called once per lane.

The bit pattern of a float, read as an integer, is a piecewise linear interpolation of its base-2
logarithm between the powers of two. A low-degree minimax polynomial in the fractional part corrects
the interpolation error.
"""

from __future__ import annotations

from .jit import compile_inline
from .simd import SimdVector, bitcast_to_float, bitcast_to_integer, floor, maximum, minimum

_MANTISSA_SCALE = 2.0**23
_EXPONENT_BIAS = 127.0
_INTERPOLATION_OFFSET = 0.043
"""Centers the error of the linear interpolation, which underestimates log₂ x by 0 to 0.086."""
_MAX_EXPONENT = 60.0
"""Results are clipped to 2^±60, so that their products are finite in float32."""
_MIN_BIT_PATTERN = (_EXPONENT_BIAS - _MAX_EXPONENT) * _MANTISSA_SCALE
_MAX_BIT_PATTERN = (_EXPONENT_BIAS + _MAX_EXPONENT) * _MANTISSA_SCALE
_LN_2 = 0.69314718
_LOG2_E = 1.44269504


@compile_inline
def log2(x: SimdVector) -> SimdVector:
    """Return log₂ x for positive x, with an absolute error below 1.3e-4."""
    linear_estimate = bitcast_to_integer(x) * (1 / _MANTISSA_SCALE) - _EXPONENT_BIAS
    t = linear_estimate - floor(linear_estimate)
    return linear_estimate + (t - t * t) * (0.43872575 + t * (-0.23905827 + t * 0.08213073))


@compile_inline
def exp2(x: SimdVector) -> SimdVector:
    """Return 2^x, with x clipped to ±`_MAX_EXPONENT` and a relative error below 1.2e-4."""
    x = minimum(maximum(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    t = x - floor(x)
    correction = (t - t * t) * (0.30457583 + t * 0.07826747)
    return bitcast_to_float((x - correction + _EXPONENT_BIAS) * _MANTISSA_SCALE)


@compile_inline
def power(x: SimdVector, exponent: float) -> SimdVector:
    """Return x^exponent for positive x, with a relative error below 3e-4 for `exponent` ≤ 2."""
    return exp2(log2(x) * exponent)


@compile_inline
def approximate_power(x: SimdVector, exponent: float) -> SimdVector:
    """Return x^exponent without the polynomial correction: within 6% for 0.3 ≤ `exponent` ≤ 1."""
    intercept = (1 - exponent) * (_EXPONENT_BIAS - _INTERPOLATION_OFFSET) * _MANTISSA_SCALE
    bit_pattern = bitcast_to_integer(x) * exponent + intercept
    return bitcast_to_float(minimum(maximum(bit_pattern, _MIN_BIT_PATTERN), _MAX_BIT_PATTERN))


@compile_inline
def log(x: SimdVector) -> SimdVector:
    """Return the natural logarithm of positive x."""
    return log2(x) * _LN_2


@compile_inline
def exp(x: SimdVector) -> SimdVector:
    """Return e^x."""
    return exp2(x * _LOG2_E)
