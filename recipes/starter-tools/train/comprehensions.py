def triple_all(numbers):
    """Return each number multiplied by three."""
    return [x * 3 for x in numbers]


def halve_all(numbers):
    """Return each number divided by two."""
    return [x / 2 for x in numbers]


def cube_all(numbers):
    """Return the cube of each number."""
    return [x**3 for x in numbers]


def decrement_all(numbers):
    """Return each number minus one."""
    return [x - 1 for x in numbers]


def divide_all(numbers, k):
    """Return each number divided by k."""
    return [x / k for x in numbers]


def subtract_from_all(numbers, value):
    """Subtract the value from each number."""
    return [x - value for x in numbers]


def raise_all(numbers, k):
    """Return each number raised to the power k."""
    return [x**k for x in numbers]


def absolute_values(numbers):
    """Return the absolute value of each number."""
    return [abs(x) for x in numbers]


def multiply_lists(numbers, others):
    """Multiply two lists element by element."""
    return [a * b for a, b in zip(numbers, others)]


def subtract_lists(numbers, others):
    """Subtract the second list from the first, element by element."""
    return [a - b for a, b in zip(numbers, others)]


def not_negatives(numbers):
    """Return the numbers that are zero or more."""
    return [x for x in numbers if x >= 0]


def greater_than_five(numbers):
    """Return the numbers greater than five."""
    return [x for x in numbers if x > 5]


def less_than_three(numbers):
    """Return the numbers less than three."""
    return [x for x in numbers if x < 3]


def only_in_first(items, others):
    """Return the items that are not in others."""
    return [x for x in items if x not in others]


def matching(items, target):
    """Return the items that equal the target."""
    return [x for x in items if x == target]


def first_cubes(n):
    """Return the cubes of the numbers from 1 to n."""
    return [i**3 for i in range(1, n + 1)]


def positive_squares(numbers):
    """Return the squares of the positive numbers."""
    return [x**2 for x in numbers if x > 0]


def replace_negatives(numbers):
    """Replace each negative number with zero."""
    return [0 if x < 0 else x for x in numbers]
