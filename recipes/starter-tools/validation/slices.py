def take(items, k):
    """Return the first k items."""
    return items[:k]


def drop(items, k):
    """Return the items after the first k."""
    return items[k:]


def prepend(items, x):
    """Return a list of x followed by the items."""
    return [x] + items


def ends(items):
    """Return the first and the last item."""
    return items[0], items[-1]


def rotate_left(items):
    """Move the first item to the end."""
    return items[1:] + items[:1]


def initials(words):
    """Return the first letter of each word."""
    return [word[0] for word in words]


def capitalize(word):
    """Return the word with its first letter in upper case."""
    return word[0].upper() + word[1:]


def shortest_word(words):
    """Return the shortest word."""
    shortest = words[0]
    for word in words[1:]:
        if len(word) < len(shortest):
            shortest = word
    return shortest
