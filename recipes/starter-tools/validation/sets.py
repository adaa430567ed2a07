def union(items, others):
    """Return the sorted union of two lists."""
    return sorted(set(items) | set(others))


def set_difference(items, others):
    """Return the sorted items that are not among the others."""
    return sorted(set(items) - set(others))


def are_disjoint(items, others):
    """Return True if the lists have no item in common."""
    return len(set(items) & set(others)) == 0


def same_items(items, others):
    """Return True if both lists hold the same set of items."""
    return set(items) == set(others)


def all_same(items):
    """Return True if all the items are the same."""
    return all(x == items[0] for x in items)


def are_anagrams(word, name):
    """Return True if the word is an anagram of the name."""
    return sorted(word) == sorted(name)


def unique(items):
    """Return the items without duplicates, in order."""
    result = []
    for x in items:
        if x not in result:
            result.append(x)
    return result
