def is_even(n):
    """Return True if n is even."""
    return n % 2 == 0


def is_odd(n):
    """Return True if n is odd."""
    return n % 2 == 1


def is_divisible(number, divisor):
    """Return True if number is divisible by divisor."""
    return number % divisor == 0


def is_multiple_of_five(number):
    """Return True if number is a multiple of 5."""
    return number % 5 == 0


def evens(numbers):
    """Return the even numbers."""
    return [x for x in numbers if x % 2 == 0]


def odds(numbers):
    """Return the odd numbers."""
    return [x for x in numbers if x % 2 != 0]


def divisors(n):
    """Return the divisors of n."""
    return [i for i in range(1, n + 1) if n % i == 0]


def gcd(number, divisor):
    """Return the greatest common divisor."""
    while divisor != 0:
        number, divisor = divisor, number % divisor
    return number


def quotient_and_remainder(number, divisor):
    """Return the quotient and the remainder."""
    return number // divisor, number % divisor
