def accuracy(correct, attempts):
    """Return the share of the attempts that were correct."""
    return correct / attempts


def goal_difference(scored, conceded):
    """Return the goals scored minus the goals conceded."""
    return scored - conceded


def league_points(wins, draws):
    """Return three points for each win and one for each draw."""
    return wins * 3 + draws


def games_played(wins, draws, losses):
    """Return the total number of games."""
    return wins + draws + losses


def is_draw(home, away):
    """Return True if both teams have the same score."""
    return home == away


def home_won(home, away):
    """Return True if the home score is higher than the away score."""
    return home > away


def add_bonus(numbers, bonus):
    """Add the bonus to each score."""
    return [score + bonus for score in numbers]


def passing_scores(numbers):
    """Return the scores of 5 or more."""
    return [score for score in numbers if score >= 5]


def lose_life(lives):
    """Return the lives left after one is lost."""
    return lives - 1
