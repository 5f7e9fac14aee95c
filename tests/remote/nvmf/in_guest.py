"""Run in the guest: `ringway apply` for each document that comes to /run/apply.

Python takes many seconds to start on an emulated CPU, so one process serves them all.
"""

import json
import socket
import time
from pathlib import Path

from click.testing import CliRunner

from ringway.cli import main

with socket.create_server("/run/apply", family=socket.AF_UNIX) as server:
    while True:
        with server.accept()[0] as connection:
            document, *flags = json.loads(connection.makefile().read())
            Path("/run/host.yaml").write_text(json.dumps(document))
            command = ["-s", "/run/rpc", "apply", "/run/host.yaml", "--json", *flags]
            start = time.monotonic()
            result = CliRunner().invoke(main, command, catch_exceptions=False)
            outcome = json.loads(result.stdout) | {"seconds": time.monotonic() - start}
            connection.sendall(json.dumps(outcome).encode())
