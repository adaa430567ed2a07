def force(mass, acceleration):
    """Return the mass times the acceleration."""
    return mass * acceleration


def density(mass, volume):
    """Return the mass divided by the volume."""
    return mass / volume


def momentum(mass, velocity):
    """Return the momentum of a body."""
    return mass * velocity


def kinetic_energy(mass, velocity):
    """Return the kinetic energy of a body."""
    return 0.5 * mass * velocity**2


def voltage(current, resistance):
    """Return the voltage by Ohm's law."""
    return current * resistance


def pressure(load, area):
    """Return the load divided by the area."""
    return load / area


def travel_time(distance, velocity):
    """Return the time that it takes to cover the distance."""
    return distance / velocity


def distance_covered(velocity, time):
    """Return the distance covered in the time."""
    return velocity * time


def frequency(period):
    """Return the frequency of a wave with this period."""
    return 1 / period


def body_mass_index(weight, height):
    """Return the weight divided by the square of the height."""
    return weight / height**2


def potential_energy(mass, gravity, height):
    """Return the potential energy of a body."""
    return mass * gravity * height


def is_freezing(x):
    """Return True if the temperature x is zero or below."""
    return x <= 0


def elapsed(start, end):
    """Return the time from start to end."""
    return end - start
