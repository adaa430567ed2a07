def add(a, b):
    """Return the sum of a and b."""
    return a + b


def subtract(a, b):
    """Return a minus b."""
    return a - b


def multiply(a, b):
    """Return the product of a and b."""
    return a * b


def double(x):
    """Return twice x."""
    return x * 2


def square(x):
    """Return the square of x."""
    return x * x


def cube(x):
    """Return the cube of x."""
    return x**3


def half(x):
    """Return half of x."""
    return x / 2


def increment(x):
    """Return x plus one."""
    return x + 1


def decrement(x):
    """Return x minus one."""
    return x - 1


def add_three(a, b, c):
    """Return the sum of a, b and c."""
    return a + b + c


def midpoint(a, b):
    """Return the average of a and b."""
    return (a + b) / 2


def power(x, k):
    """Return x raised to the power k."""
    return x**k
