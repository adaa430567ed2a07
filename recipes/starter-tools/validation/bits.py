def bitwise_and(n, number):
    """Return the bitwise and of n and number."""
    return n & number


def bitwise_or(n, number):
    """Return the bitwise or of n and number."""
    return n | number


def shift_left(n, k):
    """Shift n left by k bits."""
    return n << k


def both_true(a, b):
    """Return True if both a and b are true."""
    return bool(a and b)


def either_true(a, b):
    """Return True if a or b is true."""
    return bool(a or b)


def to_binary(n):
    """Return n in binary, without the prefix."""
    return bin(n)[2:]


def power_of_ten(k):
    """Return 10 to the power of k."""
    return 10**k
