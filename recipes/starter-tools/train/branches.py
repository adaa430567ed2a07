def safe_divide(a, b):
    """Return a divided by b, or 0 if b is zero."""
    if b == 0:
        return 0
    return a / b


def double_if_positive(x):
    """Return twice x if it is positive, or else x."""
    if x > 0:
        return 2 * x
    return x


def square_if_negative(x):
    """Return x squared if it is negative, or else x."""
    if x < 0:
        return x * x
    else:
        return x


def one_if_equal(a, b):
    """Return 1 if a equals b, or else 0."""
    if a == b:
        return 1
    else:
        return 0


def nonzero_or(x, default):
    """Return x, or the default if x is zero."""
    if x == 0:
        return default
    return x


def last_or_zero(items):
    """Return the last item, or 0 if there is none."""
    if len(items) == 0:
        return 0
    return items[-1]


def mean_or_zero(numbers):
    """Return the mean, or 0 for an empty list."""
    if not numbers:
        return 0
    return sum(numbers) / len(numbers)


def shipping_cost(price, fee):
    """Return the fee, or 0 if the price is over 10."""
    if price > 10:
        return 0
    else:
        return fee


def pay_if_able(balance, price):
    """Return the balance after paying, if it is enough."""
    if price > balance:
        return balance
    return balance - price


def ticket_price(age, price):
    """Return half the price under 18, or else all of it."""
    if age < 18:
        return price / 2
    return price


def plural(word, n):
    """Return the word, with an s unless n is one."""
    if n == 1:
        return word
    else:
        return word + "s"


def sign_name(x):
    """Return "minus" if x is negative, or else "plus"."""
    if x < 0:
        return "minus"
    return "plus"


def recursive_sum(n):
    """Return the sum of the integers up to n."""
    if n == 0:
        return 0
    return n + recursive_sum(n - 1)


def recursive_power(a, k):
    """Return a to the power of k."""
    if k == 0:
        return 1
    return a * recursive_power(a, k - 1)
