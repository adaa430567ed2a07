def is_between(x, low, high):
    """Return True if x is between low and high, inclusive."""
    return low <= x <= high


def is_outside(x, low, high):
    """Return True if x is below low or above high."""
    return x < low or x > high


def is_digit(n):
    """Return True if n is less than 10."""
    return n < 10


def at_least(x, limit):
    """Return x, or limit if x is less than limit."""
    return max(x, limit)


def numbers_between(low, high):
    """Return the list of numbers from low to high, inclusive."""
    return list(range(low, high + 1))


def count_down(n):
    """Return the numbers from n down to 1."""
    return list(range(n, 0, -1))


def is_teenager(age):
    """Return True if the age is from 13 to 19."""
    return age >= 13 and age <= 19


def is_longer(word, name):
    """Return True if the word is longer than the name."""
    return len(word) > len(name)
