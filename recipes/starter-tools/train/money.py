def add_tax(price, tax):
    """Return the price plus the tax."""
    return price + tax


def apply_discount(price, discount):
    """Return the price minus the discount."""
    return price - discount


def unit_price(cost, quantity):
    """Return the cost of one unit."""
    return cost / quantity


def wage(hours, rate):
    """Return the pay for the hours at the hourly rate."""
    return hours * rate


def deposit(balance, amount):
    """Return the balance after the amount is added."""
    return balance + amount


def withdraw(balance, amount):
    """Return the balance after the amount is taken out."""
    return balance - amount


def can_afford(money, price):
    """Return True if the money is at least the price."""
    return money >= price


def change_due(paid, price):
    """Return the amount paid minus the price."""
    return paid - price


def dollars_to_cents(dollars):
    """Convert dollars to cents."""
    return dollars * 100


def cents_to_dollars(cents):
    """Convert cents to dollars."""
    return cents / 100


def yearly_salary(monthly):
    """Return the salary for twelve months."""
    return monthly * 12


def split_bill(bill, people):
    """Return each person's share of the bill."""
    return bill / people


def simple_interest(principal, rate, years):
    """Return the simple interest."""
    return principal * rate * years


def is_profitable(revenue, cost):
    """Return True if the revenue is greater than the cost."""
    return revenue > cost


def net_income(income, expenses):
    """Return the income minus the expenses."""
    return income - expenses


def order_total(price, quantity, shipping):
    """Return the cost of the items plus shipping."""
    return price * quantity + shipping


def half_price(price):
    """Return half of the price."""
    return price / 2


def is_over_budget(spent, budget):
    """Return True if more than the budget was spent."""
    return spent > budget
