def count_nonzero(numbers):
    """Return how many numbers are not zero."""
    count = 0
    for x in numbers:
        if x != 0:
            count += 1
    return count


def count_ones(values):
    """Return how many values are one."""
    ones = 0
    for value in values:
        if value == 1:
            ones += 1
    return ones


def count_long_words(words, k):
    """Return how many words are longer than k."""
    count = 0
    for word in words:
        if len(word) > k:
            count += 1
    return count


def count_spaces(sentence):
    """Return the number of spaces."""
    spaces = 0
    for char in sentence:
        if char == " ":
            spaces += 1
    return spaces


def count_shared(items, others):
    """Return how many items are in others."""
    shared = 0
    for item in items:
        if item in others:
            shared += 1
    return shared


def count_different(items, target):
    """Return how many items differ from target."""
    count = 0
    for item in items:
        if item != target:
            count += 1
    return count


def count_words_with(words, letter):
    """Return how many words contain the letter."""
    found = 0
    for word in words:
        if letter in word:
            found += 1
    return found


def count_consonants(word):
    """Return the number of consonants."""
    n = 0
    for c in word:
        if c not in "aeiou":
            n += 1
    return n


def count_losses(values):
    """Return how many values are below zero."""
    losses = 0
    for v in values:
        if v < 0:
            losses += 1
    return losses


def count_over_five(numbers):
    """Return how many numbers are over five."""
    total = 0
    for n in numbers:
        if n > 5:
            total += 1
    return total
