"""Interprets the errors of the Hugging Face hub's client."""


def refusal_status(error: BaseException | None) -> int | None:
    """The HTTP status with which the hub refused, if it did.

    After a refusal the client looks in its cache, and raises an error about that, with the refusal as its cause.
    """
    # Imported late: it takes a noticeable part of a second.
    from huggingface_hub.errors import HfHubHTTPError

    while error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            return int(error.response.status_code)
        error = error.__cause__
    return None
