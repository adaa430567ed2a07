"""Modal needs an account, so SWE-ReX's real deployment talks to a stand-in for Modal's client, and to a real server."""

import asyncio
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import pytest

from appliance.sandbox.remote import swerex_transport
from tests.support.machines import swerex_server

pytestmark = pytest.mark.slow

TOKEN = "made-up-token"


@pytest.fixture
def rented(tmp_path):
    machine, modal = AsyncMock(), MagicMock(Image=type("Image", (), {}))
    modal.Sandbox.create.aio = AsyncMock(return_value=machine)
    stand_ins = {"modal": modal, "boto3": MagicMock(), "botocore": MagicMock(), "botocore.exceptions": MagicMock()}
    with swerex_server(tmp_path, TOKEN) as (url, _), patch.dict(sys.modules, stand_ins):
        from swerex.deployment import modal as deployments

        machine.poll.aio.return_value = None
        machine.tunnels.aio.return_value = {8880: SimpleNamespace(url=url)}
        with (
            patch.object(deployments._ImageBuilder, "auto"),
            patch.object(deployments.ModalDeployment, "_get_token", return_value=TOKEN),
        ):
            yield machine, url


@pytest.mark.parametrize("starts", [True, False])
async def test_a_rented_machine_is_given_back(rented, starts):
    machine, url = rented
    if not starts:
        machine.tunnels.aio.side_effect = OSError("No tunnel.")
    with nullcontext() if starts else pytest.raises(OSError, match="No tunnel"):
        async with swerex_transport._open_server("modal") as found:
            assert found == (url, TOKEN)
            machine.terminate.aio.assert_not_awaited()
    machine.terminate.aio.assert_awaited_once()


async def test_a_cancellation_does_not_cut_the_giving_back_short(rented):
    async def use():
        async with swerex_transport._open_server("modal"):
            pass

    async def terminate():
        using.cancel()
        await asyncio.sleep(0.05)
        ended.append(True)

    ended, rented[0].terminate.aio = [], terminate
    using = asyncio.create_task(use())
    await asyncio.wait([using])
    assert ended and using.cancelled()
