def hours_to_minutes(hours):
    """Convert hours to minutes."""
    return hours * 60


def seconds_to_minutes(seconds):
    """Convert seconds to minutes."""
    return seconds / 60


def hours_to_seconds(hours):
    """Convert hours to seconds."""
    return hours * 3600


def years_to_months(years):
    """Convert years to months."""
    return years * 12


def years_to_days(years):
    """Convert years to days."""
    return years * 365


def hours_to_days(hours):
    """Convert hours to days."""
    return hours / 24


def days_to_weeks(days):
    """Convert days to weeks."""
    return days / 7


def feet_to_inches(feet):
    """Convert feet to inches."""
    return feet * 12


def yards_to_feet(yards):
    """Convert yards to feet."""
    return yards * 3


def kilometers_to_meters(kilometers):
    """Convert kilometers to meters."""
    return kilometers * 1000


def centimeters_to_meters(centimeters):
    """Convert centimeters to meters."""
    return centimeters / 100


def liters_to_milliliters(liters):
    """Convert liters to milliliters."""
    return liters * 1000


def bytes_to_bits(size):
    """Convert a size in bytes to bits."""
    return size * 8


def kilobytes_to_bytes(kilobytes):
    """Convert kilobytes to bytes."""
    return kilobytes * 1024


def fahrenheit_to_celsius(fahrenheit):
    """Convert Fahrenheit to Celsius."""
    return (fahrenheit - 32) * 5 / 9


def total_seconds(minutes, seconds):
    """Return the minutes and seconds as seconds."""
    return minutes * 60 + seconds
