def square_area(side):
    """Return the area of a square."""
    return side * side


def cube_volume(side):
    """Return the volume of a cube."""
    return side**3


def cube_surface(side):
    """Return the surface area of a cube."""
    return 6 * side**2


def circle_radius(width):
    """Return the radius of a circle of this width."""
    return width / 2


def parallelogram_area(base, height):
    """Return the area of a parallelogram."""
    return base * height


def trapezoid_area(top, bottom, height):
    """Return the area of a trapezoid."""
    return (top + bottom) * height / 2


def hypotenuse(a, b):
    """Return the hypotenuse of a right triangle."""
    return (a**2 + b**2) ** 0.5


def hexagon_perimeter(side):
    """Return the perimeter of a regular hexagon."""
    return 6 * side


def third_angle(alpha, beta):
    """Return the third angle of a triangle, in degrees."""
    return 180 - alpha - beta


def complement(angle):
    """Return the angle that adds up to 90 degrees with this one."""
    return 90 - angle


def aspect_ratio(width, height):
    """Return the width divided by the height."""
    return width / height


def is_landscape(width, height):
    """Return True if the width is greater than the height."""
    return width > height


def slope_of(x1, y1, x2, y2):
    """Return the slope of the line through two points."""
    return (y2 - y1) / (x2 - x1)


def manhattan_distance(x1, y1, x2, y2):
    """Return the Manhattan distance of two points."""
    return abs(x1 - x2) + abs(y1 - y2)


def move_point(x, y, dx, dy):
    """Return the point moved by dx and dy."""
    return x + dx, y + dy
