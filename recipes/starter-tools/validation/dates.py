def next_year(year):
    """Return the year after this one."""
    return year + 1


def age_in(year, birth_year):
    """Return someone's age in the year."""
    return year - birth_year


def is_december(month):
    """Return True if the month is the twelfth."""
    return month == 12


def is_morning(hour):
    """Return True if the hour is before 12."""
    return hour < 12


def days_left(day, deadline):
    """Return the days from the day to the deadline."""
    return deadline - day


def is_overdue(day, deadline):
    """Return True if the day is after the deadline."""
    return day > deadline


def decades_to_years(decades):
    """Convert decades to years."""
    return decades * 10
