def double_all(numbers):
    """Return a list with each number doubled."""
    return [x * 2 for x in numbers]


def square_all(numbers):
    """Return the square of each number."""
    return [x**2 for x in numbers]


def add_one_to_all(numbers):
    """Return a list with one added to each number."""
    return [x + 1 for x in numbers]


def scale(numbers, factor):
    """Multiply each number by factor."""
    return [x * factor for x in numbers]


def shift(numbers, offset):
    """Add offset to each number."""
    return [x + offset for x in numbers]


def add_lists(numbers, others):
    """Add two lists element by element."""
    return [x + y for x, y in zip(numbers, others)]


def count_up(n):
    """Return the list of integers from 1 to n."""
    return list(range(1, n + 1))


def first_squares(n):
    """Return the squares of the integers below n."""
    return [i * i for i in range(n)]
