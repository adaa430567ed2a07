def sum_of_doubles(numbers):
    """Return the sum of twice each number."""
    total = 0
    for x in numbers:
        total += 2 * x
    return total


def subtract_all(a, numbers):
    """Return a minus all the numbers."""
    result = a
    for x in numbers:
        result -= x
    return result


def final_balance(balance, values):
    """Return the balance with every value added."""
    total = balance
    for value in values:
        total += value
    return total


def repeated_sum(a, k):
    """Return a added up k times."""
    total = 0
    for _ in range(k):
        total += a
    return total


def repeated_product(a, k):
    """Return a multiplied by itself k times."""
    result = 1
    for _ in range(k):
        result *= a
    return result


def double_times(x, k):
    """Return x doubled k times."""
    result = x
    for _ in range(k):
        result *= 2
    return result


def sum_below(n):
    """Return the sum of the integers below n."""
    total = 0
    for i in range(n):
        total += i
    return total


def squares_below(n):
    """Return the sum of i squared for each i below n."""
    total = 0
    for i in range(n):
        total += i * i
    return total


def product_up_to(n):
    """Return the product of the integers from 1 to n."""
    product = 1
    for i in range(1, n + 1):
        product *= i
    return product


def average_length(words):
    """Return the average length of the words."""
    total = 0
    for word in words:
        total += len(word)
    return total / len(words)


def weighted_sum(values, k):
    """Return the sum of each value times k."""
    total = 0
    for value in values:
        total += value * k
    return total


def total_distance(numbers, target):
    """Return the total distance to the target."""
    total = 0
    for x in numbers:
        total += abs(x - target)
    return total


def letter_total(words, letter):
    """Return how often the letter is in the words."""
    total = 0
    for word in words:
        total += word.count(letter)
    return total


def sum_of_differences(numbers, others):
    """Return the sum of the differences."""
    total = 0
    for a, b in zip(numbers, others):
        total += a - b
    return total


def sum_above(numbers, limit):
    """Return the sum of the numbers above limit."""
    total = 0
    for x in numbers:
        if x > limit:
            total += x
    return total


def sum_except(numbers, target):
    """Return the sum without the target."""
    total = 0
    for n in numbers:
        if n != target:
            total += n
    return total


def product_of_nonzero(numbers):
    """Return the product of the nonzero numbers."""
    result = 1
    for x in numbers:
        if x != 0:
            result *= x
    return result
