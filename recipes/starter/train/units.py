def minutes_to_seconds(minutes):
    """Convert minutes to seconds."""
    return minutes * 60


def days_to_hours(days):
    """Convert days to hours."""
    return days * 24


def weeks_to_days(weeks):
    """Convert weeks to days."""
    return weeks * 7


def meters_to_centimeters(meters):
    """Convert meters to centimeters."""
    return meters * 100


def grams_to_kilograms(grams):
    """Convert grams to kilograms."""
    return grams / 1000


def celsius_to_fahrenheit(celsius):
    """Convert Celsius to Fahrenheit."""
    return celsius * 9 / 5 + 32


def speed(distance, hours):
    """Return the distance divided by the hours."""
    return distance / hours


def total_cost(price, quantity):
    """Return the price times the quantity."""
    return price * quantity


def profit(revenue, cost):
    """Return the revenue minus the cost."""
    return revenue - cost
