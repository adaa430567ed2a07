def triple(x):
    """Return three times x."""
    return x * 3


def quadruple(x):
    """Return four times x."""
    return x * 4


def negate(x):
    """Return x with its sign changed."""
    return x * -1


def add_ten(x):
    """Return x plus ten."""
    return x + 10


def subtract_two(x):
    """Return x minus two."""
    return x - 2


def divide(dividend, divisor):
    """Return the dividend divided by the divisor."""
    return dividend / divisor


def reciprocal(side):
    """Return one divided by side."""
    return 1 / side


def multiply_three(a, b, c):
    """Return the product of a, b and c."""
    return a * b * c


def square_of_sum(a, b):
    """Return the square of the sum of a and b."""
    return (a + b) ** 2


def difference_of_squares(a, b):
    """Return a squared minus b squared."""
    return a**2 - b**2


def add_squares(a, b):
    """Return a squared plus b squared."""
    return a**2 + b**2


def square_root(area):
    """Return the square root of area."""
    return area**0.5


def average_of_three(a, b, c):
    """Return the average of a, b and c."""
    return (a + b + c) / 3


def multiply_and_add(a, b, c):
    """Return a times b, plus c."""
    return a * b + c


def add_and_double(a, b):
    """Return twice the sum of a and b."""
    return 2 * (a + b)


def line_value(slope, x, intercept):
    """Return the value of a line at x."""
    return slope * x + intercept


def discriminant(a, b, c):
    """Return the discriminant of a quadratic equation."""
    return b**2 - 4 * a * c


def fourth_power(x):
    """Return x to the power of four."""
    return x**4


def quarter(x):
    """Return a quarter of x."""
    return x / 4


def sum_and_difference(a, b):
    """Return the sum and the difference of a and b."""
    return a + b, a - b
