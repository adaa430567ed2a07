def room_surface(width, length):
    """Return the area of the floor and the ceiling."""
    area = width * length
    return 2 * area


def bill_with_tip(price, quantity, tip):
    """Return the cost of the items, plus the tip."""
    cost = price * quantity
    return cost + tip


def money_left(budget, price, quantity):
    """Return the budget minus the cost of the items."""
    cost = price * quantity
    return budget - cost


def average_of_two(a, b):
    """Return the average of a and b."""
    total = a + b
    return total / 2


def squared_distance(a, b):
    """Return the square of a minus b."""
    difference = a - b
    return difference * difference


def share_each(numbers, k):
    """Return the sum of the numbers, divided by k."""
    total = sum(numbers)
    return total / k


def word_count(sentence):
    """Return the number of words."""
    words = sentence.split()
    count = len(words)
    return count


def outer_sum(numbers):
    """Return the first number plus the last."""
    first = numbers[0]
    last = numbers[-1]
    return first + last


def fence_cost(width, length, price):
    """Return the perimeter times the price."""
    perimeter = 2 * (width + length)
    return perimeter * price


def weekly_pay(hours, rate):
    """Return the pay for five days of so many hours."""
    daily = hours * rate
    return 5 * daily
