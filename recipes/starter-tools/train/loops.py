def count_positives(numbers):
    """Return how many numbers are positive."""
    count = 0
    for x in numbers:
        if x > 0:
            count += 1
    return count


def count_above(numbers, limit):
    """Return how many numbers are greater than limit."""
    return sum(1 for x in numbers if x > limit)


def count_below(numbers, limit):
    """Return how many numbers are less than limit."""
    return len([x for x in numbers if x < limit])


def sum_of_negatives(numbers):
    """Return the sum of the negative numbers."""
    return sum(x for x in numbers if x < 0)


def sum_of_absolutes(numbers):
    """Return the sum of the absolute values."""
    result = 0
    for x in numbers:
        result += abs(x)
    return result


def sum_both(numbers, others):
    """Return the sum of the numbers in both lists."""
    return sum(numbers) + sum(others)


def all_negative(numbers):
    """Return True if all the numbers are negative."""
    return all(x < 0 for x in numbers)


def any_positive(numbers):
    """Return True if any number is positive."""
    return any(x > 0 for x in numbers)


def all_zero(numbers):
    """Return True if all the numbers are zero."""
    return all(x == 0 for x in numbers)


def any_above(numbers, limit):
    """Return True if any number is greater than limit."""
    return any(x > limit for x in numbers)


def first_positive(numbers):
    """Return the first positive number, or None."""
    for x in numbers:
        if x > 0:
            return x
    return None


def is_subset(items, others):
    """Return True if every item is in others."""
    return all(x in others for x in items)


def all_unique(items):
    """Return True if no item occurs twice."""
    return len(items) == len(set(items))


def fibonacci(n):
    """Return the nth Fibonacci number."""
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


def triangular_number(n):
    """Return the nth triangular number."""
    return n * (n + 1) // 2


def running_totals(numbers):
    """Return the cumulative sums of the numbers."""
    result, current = [], 0
    for x in numbers:
        current += x
        result.append(current)
    return result


def sums_to(numbers, target):
    """Return True if the numbers add up to the target."""
    return sum(numbers) == target
