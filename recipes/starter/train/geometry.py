def rectangle_area(width, height):
    """Return the area of a rectangle."""
    return width * height


def rectangle_perimeter(width, height):
    """Return the perimeter of a rectangle."""
    return 2 * (width + height)


def triangle_area(base, height):
    """Return the area of a triangle."""
    return base * height / 2


def box_volume(length, width, height):
    """Return the volume of a box."""
    return length * width * height


def square_perimeter(side):
    """Return the perimeter of a square."""
    return 4 * side


def diameter(radius):
    """Return the diameter of a circle."""
    return 2 * radius


def triangle_perimeter(length, width, side):
    """Return the sum of the three sides."""
    return length + width + side


def is_square(width, height):
    """Return True if the width equals the height."""
    return width == height
