def first(items):
    """Return the first item."""
    return items[0]


def last(items):
    """Return the last item."""
    return items[-1]


def second(items):
    """Return the second item."""
    return items[1]


def without_first(items):
    """Return all items except the first."""
    return items[1:]


def without_last(items):
    """Return all items except the last."""
    return items[:-1]


def first_two(items):
    """Return the first two items."""
    return items[:2]


def every_other(items):
    """Return every second item, starting with the first."""
    return items[::2]


def reverse_list(items):
    """Return the items in reverse order."""
    return items[::-1]


def concatenate(items, others):
    """Return items followed by others."""
    return items + others


def last_index(items):
    """Return the index of the last item."""
    return len(items) - 1


def middle(items):
    """Return the middle item."""
    return items[len(items) // 2]


def swap(a, b):
    """Return the pair b, a."""
    return b, a
