def positives(numbers):
    """Return the positive numbers."""
    return [x for x in numbers if x > 0]


def negatives(numbers):
    """Return the negative numbers."""
    return [x for x in numbers if x < 0]


def remove_zeros(numbers):
    """Return the numbers that are not zero."""
    return [x for x in numbers if x != 0]


def remove_all(items, target):
    """Return the items that are not equal to target."""
    return [item for item in items if item != target]


def above(numbers, limit):
    """Return the numbers greater than limit."""
    return [x for x in numbers if x > limit]


def below(numbers, limit):
    """Return the numbers less than limit."""
    return [x for x in numbers if x < limit]


def long_words(words, k):
    """Return the words longer than k letters."""
    return [word for word in words if len(word) > k]


def common_items(items, others):
    """Return the items that are also in others."""
    return [item for item in items if item in others]
