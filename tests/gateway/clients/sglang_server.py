"""`python sglang_server.py SOCKET [SGLANG OPTIONS]`, in SGLang's environment and a network namespace of its own."""

import asyncio
import contextlib
import sys
import threading
import types

PORT = 30000

# SGLang imports torchvision, whose wheel on PyPI is built for CUDA. Beside the CPU build of torch its operators do not
# load, and this module of it then raises. It is replaced at the top, so that SGLang's spawned processes do so too.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def relay(client_reader, client_writer):
    """When either side hangs up, so does the other."""
    with contextlib.closing(client_writer), contextlib.suppress(ConnectionError):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", PORT)
        await asyncio.gather(copy(client_reader, server_writer), copy(server_reader, client_writer))


async def listen(path):
    await (await asyncio.start_unix_server(relay, path, backlog=1024)).serve_forever()


if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    threading.Thread(target=asyncio.run, args=[listen(sys.argv[1])], daemon=True).start()
    run_server(prepare_server_args([*sys.argv[2:], "--host", "127.0.0.1", "--port", str(PORT)]))
