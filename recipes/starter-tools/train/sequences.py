def third(items):
    """Return the third item."""
    return items[2]


def second_last(items):
    """Return the second to last item."""
    return items[-2]


def first_three(items):
    """Return the first three items."""
    return items[:3]


def last_two(items):
    """Return the last two items."""
    return items[-2:]


def item_at(items, k):
    """Return the item at index k."""
    return items[k]


def repeat_list(items, k):
    """Return the list repeated k times."""
    return items * k


def zeros(n):
    """Return a list of n zeros."""
    return [0] * n


def ones(n):
    """Return a list of n ones."""
    return [1] * n


def add_item(items, x):
    """Return the list with x added at the end."""
    items.append(x)
    return items


def make_pair(a, b):
    """Return a tuple of a and b."""
    return a, b


def pair_up(items, others):
    """Return the pairs of items from both lists."""
    return list(zip(items, others))


def first_half(items):
    """Return the first half of the list."""
    return items[: len(items) // 2]


def second_half(items):
    """Return the second half of the list."""
    return items[len(items) // 2 :]


def is_not_empty(items):
    """Return True if the list has any items."""
    return len(items) > 0


def has_two_items(items):
    """Return True if the list has exactly two items."""
    return len(items) == 2


def combined_length(items, others):
    """Return the total length of both lists."""
    return len(items) + len(others)


def is_missing(items, target):
    """Return True if target is not in the list."""
    return target not in items


def first_or_none(items):
    """Return the first item, or None if the list is empty."""
    if len(items) == 0:
        return None
    return items[0]


def same_first_item(items, others):
    """Return True if both lists begin with the same item."""
    return items[0] == others[0]


def add_first_two(numbers):
    """Return the sum of the first two numbers."""
    return numbers[0] + numbers[1]
