def total(numbers):
    """Return the sum of the numbers."""
    result = 0
    for number in numbers:
        result += number
    return result


def product(numbers):
    """Return the product of the numbers."""
    result = 1
    for number in numbers:
        result *= number
    return result


def mean(numbers):
    """Return the mean of the numbers."""
    return sum(numbers) / len(numbers)


def sum_of_squares(numbers):
    """Return the sum of the squares of the numbers."""
    return sum(x * x for x in numbers)


def sum_of_positives(numbers):
    """Return the sum of the positive numbers."""
    return sum(x for x in numbers if x > 0)


def sum_to(n):
    """Return the sum of the integers from 1 to n."""
    return sum(range(1, n + 1))


def factorial(n):
    """Return the factorial of n."""
    if n == 0:
        return 1
    return n * factorial(n - 1)


def dot_product(numbers, others):
    """Return the dot product of two lists."""
    return sum(x * y for x, y in zip(numbers, others))


def sum_of_cubes(numbers):
    """Return the sum of the cubes of the numbers."""
    return sum(x**3 for x in numbers)


def total_length(words):
    """Return the total length of the words."""
    result = 0
    for word in words:
        result += len(word)
    return result
