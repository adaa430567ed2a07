"""The arguments and options that several commands share."""

from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunName = Annotated[str | None, typer.Argument(metavar="RUN", help="A run's name or folder. Default: the latest.")]
RecipeWords = Annotated[
    list[str] | None, typer.Argument(metavar="RECIPE KEY=VALUE", help="A shipped recipe or a file, and changes.")
]
RecipeOrRunWords = Annotated[
    list[str] | None, typer.Argument(metavar="RECIPE|RUN KEY=VALUE", help="Where the tasks and the agent come from.")
]
CheckpointStep = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="A run's checkpoint; 0 is its original. Default: the newest.")
]
BestCheckpoint = Annotated[bool, typer.Option("--best", help="The run's checkpoint with the best held-out score.")]
Endpoint = Annotated[
    str | None, typer.Option(metavar="URL", help="An OpenAI-compatible API. Key: APPLIANCE_ENDPOINT_KEY.")
]
EndpointModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model's name at the endpoint.")]
Jobs = Annotated[int, typer.Option(min=0, max=1024, help="Sandboxes at once. Default: one for each core.")]
