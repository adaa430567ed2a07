def last_digit(number):
    """Return the last digit of the number."""
    return number % 10


def drop_last_digit(number):
    """Return the number without its last digit."""
    return number // 10


def append_digit(number, k):
    """Return the number with the digit k appended."""
    return number * 10 + k


def first_digit(number):
    """Return the first digit of the number."""
    return int(str(number)[0])


def digit_sum(number):
    """Return the sum of the digits of the number."""
    result = 0
    for digit in str(number):
        result += int(digit)
    return result


def power_of_two(n):
    """Return 2 to the power of n."""
    return 2**n


def ends_in_zero(number):
    """Return True if the last digit is 0."""
    return str(number)[-1] == "0"


def percent_of(part, whole):
    """Return part as a percentage of whole."""
    return 100 * part / whole
