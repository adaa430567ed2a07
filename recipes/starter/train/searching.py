def contains(items, target):
    """Return True if target is in items."""
    return target in items


def find_index(items, target):
    """Return the index of target, or -1 if it is missing."""
    for i, item in enumerate(items):
        if item == target:
            return i
    return -1


def all_positive(numbers):
    """Return True if every number is positive."""
    return all(x > 0 for x in numbers)


def any_negative(numbers):
    """Return True if any number is negative."""
    return any(x < 0 for x in numbers)


def has_zero(numbers):
    """Return True if the list contains zero."""
    return 0 in numbers


def first_negative(numbers):
    """Return the first negative number, or None."""
    for x in numbers:
        if x < 0:
            return x
    return None


def has_letter(word, letter):
    """Return True if the word contains the letter."""
    return letter in word
