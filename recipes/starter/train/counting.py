def count_items(items):
    """Return the number of items."""
    count = 0
    for _ in items:
        count += 1
    return count


def count_occurrences(items, target):
    """Return how many times target occurs in items."""
    count = 0
    for item in items:
        if item == target:
            count += 1
    return count


def count_negatives(numbers):
    """Return how many numbers are negative."""
    return len([x for x in numbers if x < 0])


def count_zeros(numbers):
    """Return how many numbers are zero."""
    return numbers.count(0)


def count_vowels(word):
    """Return the number of vowels in the word."""
    return sum(1 for c in word if c in "aeiou")


def count_letter(word, letter):
    """Return how many times the letter occurs in the word."""
    return word.count(letter)


def is_empty(items):
    """Return True if the list is empty."""
    return len(items) == 0


def same_length(items, others):
    """Return True if the two lists have the same length."""
    return len(items) == len(others)


def has_duplicates(items):
    """Return True if any item occurs twice."""
    return len(set(items)) != len(items)
