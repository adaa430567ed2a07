def larger(a, b):
    """Return the larger of a and b."""
    if a > b:
        return a
    return b


def smaller(a, b):
    """Return the smaller of a and b."""
    return a if a < b else b


def largest(numbers):
    """Return the largest number."""
    best = numbers[0]
    for x in numbers:
        if x > best:
            best = x
    return best


def smallest(numbers):
    """Return the smallest number."""
    return sorted(numbers)[0]


def largest_of_three(a, b, c):
    """Return the largest of a, b and c."""
    return max(a, b, c)


def spread(numbers):
    """Return the maximum minus the minimum."""
    return max(numbers) - min(numbers)


def longest_word(words):
    """Return the longest word."""
    best = words[0]
    for word in words:
        if len(word) > len(best):
            best = word
    return best


def at_most(x, limit):
    """Return x, or limit if x is greater than limit."""
    return min(x, limit)


def sort_descending(numbers):
    """Return the numbers sorted from largest to smallest."""
    return sorted(numbers, reverse=True)


def is_sorted(numbers):
    """Return True if the numbers are in ascending order."""
    return numbers == sorted(numbers)
