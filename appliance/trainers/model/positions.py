"""How long a sequence a model can read."""

from appliance.errors import UserError
from appliance.trainers.model.config import HubConfig

_SCALED_ROPE_TYPES = ("yarn", "linear", "dynamic")


def positions_of(config: HubConfig) -> int:
    """The model's positions, with those that rotary scaling adds. It is 0 for a model that names no limit."""
    positions = config.count("max_position_embeddings", 0) or config.count("n_positions", 0)
    rope = config.table("rope_scaling")
    factor = rope.get("factor")
    if rope.get("rope_type", rope.get("type")) not in _SCALED_ROPE_TYPES or not isinstance(factor, int | float):
        return positions
    original = HubConfig(config.path, rope).count("original_max_position_embeddings", positions)
    return max(positions, int(original * factor))


def check_positions(context: int, positions: int) -> None:
    if 0 < positions < context:
        raise UserError(
            f"model.context = {context}, but the model has only {positions} positions, by its config.json.",
            f"Set model.context to {positions} or less.",
        )
