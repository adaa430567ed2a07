def is_greater(a, b):
    """Return True if a is greater than b."""
    return a > b


def is_less(a, b):
    """Return True if a is less than b."""
    return a < b


def are_different(a, b):
    """Return True if a and b are different."""
    return a != b


def is_nonzero(x):
    """Return True if x is not zero."""
    return x != 0


def is_not_negative(x):
    """Return True if x is zero or positive."""
    return x >= 0


def is_one(k):
    """Return True if k is one."""
    return k == 1


def both_negative(a, b):
    """Return True if both a and b are negative."""
    return a < 0 and b < 0


def either_positive(a, b):
    """Return True if a or b is positive."""
    return a > 0 or b > 0


def either_negative(a, b):
    """Return True if a or b is negative."""
    return a < 0 or b < 0


def both_zero(a, b):
    """Return True if both a and b are zero."""
    return a == 0 and b == 0


def all_three_equal(a, b, c):
    """Return True if a, b and c are all equal."""
    return a == b and b == c


def are_opposite(a, b):
    """Return True if a and b add up to zero."""
    return a + b == 0


def is_child(age):
    """Return True if the age is under 18."""
    return age < 18


def can_drive(age):
    """Return True if the age is 16 or more."""
    return age >= 16


def has_passed(score, threshold):
    """Return True if the score is at least the threshold."""
    return score >= threshold


def is_full(count, capacity):
    """Return True if the count has reached the capacity."""
    return count >= capacity


def compare(a, b):
    """Return -1 if a is less than b, 1 if it is greater, and else 0."""
    if a < b:
        return -1
    if a > b:
        return 1
    return 0


def is_double(a, b):
    """Return True if a is twice b."""
    return a == 2 * b
