def negate_all(numbers):
    """Return each number times minus one."""
    result = []
    for x in numbers:
        result.append(x * -1)
    return result


def add_ten_to_all(numbers):
    """Return each number plus ten."""
    result = []
    for x in numbers:
        result.append(x + 10)
    return result


def quadruple_all(values):
    """Return each value times four."""
    result = []
    for value in values:
        result.append(value * 4)
    return result


def lower_all(numbers, k):
    """Return each number minus k."""
    lowered = []
    for n in numbers:
        lowered.append(n - k)
    return lowered


def first_letters(words):
    """Return the first letter of each word."""
    letters = []
    for word in words:
        letters.append(word[0])
    return letters


def last_letters(words):
    """Return the last letter of each word."""
    letters = []
    for word in words:
        letters.append(word[-1])
    return letters


def times_table(a, k):
    """Return the first k multiples of a."""
    table = []
    for i in range(1, k + 1):
        table.append(a * i)
    return table


def pair_sums(numbers, others):
    """Return the sum of each pair."""
    sums = []
    for a, b in zip(numbers, others):
        sums.append(a + b)
    return sums


def keep_gains(values):
    """Return the values above zero."""
    gains = []
    for value in values:
        if value > 0:
            gains.append(value)
    return gains


def keep_losses(values):
    """Return the values below zero."""
    losses = []
    for value in values:
        if value < 0:
            losses.append(value)
    return losses


def drop_ones(numbers):
    """Return the numbers that are not one."""
    result = []
    for x in numbers:
        if x != 1:
            result.append(x)
    return result


def positions(items, target):
    """Return the indexes of target."""
    result = []
    for i, item in enumerate(items):
        if item == target:
            result.append(i)
    return result


def words_of_length(words, k):
    """Return the words of k letters."""
    found = []
    for word in words:
        if len(word) == k:
            found.append(word)
    return found


def words_without(words, letter):
    """Return the words without the letter."""
    kept = []
    for word in words:
        if letter not in word:
            kept.append(word)
    return kept


def steps_between(numbers):
    """Return each number minus the one before."""
    steps = []
    for i in range(1, len(numbers)):
        steps.append(numbers[i] - numbers[i - 1])
    return steps
