"""Integer arithmetic that Python has no operator for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide by a positive number, and round up."""
    return (dividend + divisor - 1) // divisor
