import asyncio

import pytest

from appliance.errors import UserError
from appliance.store.control import send_action
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.writer import Writer
from appliance.supervisor.control_socket import serve_control_socket


async def test_the_socket_is_private_and_works_in_a_folder_with_a_long_path(tmp_path):
    (folder := RunFolder(tmp_path / ("long" * 40))).create()
    async with serve_control_socket(folder, {"echo": str.upper}, Writer(folder.store)):
        assert (folder.path / "control.sock").stat().st_mode & 0o777 == 0o600
        assert await asyncio.to_thread(send_action, folder, "echo", "this") == "THIS"
        with pytest.raises(UserError, match="cannot pause now"):
            await asyncio.to_thread(send_action, folder, "pause")
    assert not (folder.path / "control.sock").exists()


async def test_a_run_goes_on_where_no_socket_can_be_made(tmp_path):
    (tmp_path / "control.sock").mkdir()
    async with serve_control_socket(folder := RunFolder(tmp_path), {}, Writer(folder.store)):
        with Reader(folder) as reader:
            assert "`appliance stop` still works" in reader.alerts()[0].message
