def is_positive(x):
    """Return True if x is greater than zero."""
    return x > 0


def is_negative(x):
    """Return True if x is less than zero."""
    return x < 0


def is_zero(x):
    """Return True if x is zero."""
    return x == 0


def absolute(x):
    """Return the absolute value of x."""
    if x < 0:
        return -x
    return x


def sign(x):
    """Return 1, -1 or 0, the sign of x."""
    if x > 0:
        return 1
    if x < 0:
        return -1
    return 0


def absolute_difference(a, b):
    """Return the absolute difference of a and b."""
    return abs(a - b)


def both_positive(a, b):
    """Return True if a and b are both positive."""
    return a > 0 and b > 0


def either_zero(a, b):
    """Return True if a or b is zero."""
    return a == 0 or b == 0


def are_equal(a, b):
    """Return True if a equals b."""
    return a == b


def is_adult(age):
    """Return True if the age is 18 or more."""
    return age >= 18
