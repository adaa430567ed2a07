def has_one(numbers):
    """Return True if any number is one."""
    for x in numbers:
        if x == 1:
            return True
    return False


def has_no_zero(numbers):
    """Return True if no number is zero."""
    for x in numbers:
        if x == 0:
            return False
    return True


def any_below(numbers, limit):
    """Return True if any number is below limit."""
    for x in numbers:
        if x < limit:
            return True
    return False


def none_above(values, limit):
    """Return True if no value is above limit."""
    for value in values:
        if value > limit:
            return False
    return True


def all_equal_to(items, target):
    """Return True if every item equals target."""
    for item in items:
        if item != target:
            return False
    return True


def has_long_word(words, k):
    """Return True if a word is longer than k."""
    for word in words:
        if len(word) > k:
            return True
    return False


def has_vowel(word):
    """Return True if the word has a vowel."""
    for c in word:
        if c in "aeiou":
            return True
    return False


def shares_item(items, others):
    """Return True if any item is in others."""
    for item in items:
        if item in others:
            return True
    return False


def first_nonzero(numbers):
    """Return the first nonzero number, or None."""
    for x in numbers:
        if x != 0:
            return x
    return None


def first_above(numbers, limit):
    """Return the first number above limit, or None."""
    for n in numbers:
        if n > limit:
            return n
    return None


def first_below(values, limit):
    """Return the first value below limit, or None."""
    for value in values:
        if value < limit:
            return value
    return None


def index_of_zero(numbers):
    """Return the index of the first zero, or -1."""
    for i, x in enumerate(numbers):
        if x == 0:
            return i
    return -1


def find_letter(word, letter):
    """Return the index of the letter, or -1."""
    for i in range(len(word)):
        if word[i] == letter:
            return i
    return -1


def first_word_with(words, letter):
    """Return the first word with the letter, or None."""
    for word in words:
        if letter in word:
            return word
    return None
