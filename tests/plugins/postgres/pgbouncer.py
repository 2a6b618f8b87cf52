"""A PgBouncer of our own, on loopback, in front of the tests' server."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.postgres_server import PASSWORD

MISSING = "PgBouncer is not installed (Debian: apt-get install pgbouncer)"
PROGRAM = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


class PgBouncer:
    """Use it with `with`. `settings` are PgBouncer's own."""

    def __init__(self, server, **settings):
        self._server = server
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "plain",
            "auth_file": "users",
            "server_login_retry": 0.1,
            **settings,
        }

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="greenroom-pgbouncer-"))
        self._folder.chmod(0o755)
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self._settings.items()]
        (self._folder / "settings.ini").write_text("\n".join(lines))
        (self._folder / "users").write_text(f'"greenroom" "{PASSWORD}"\n')
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder)

    def route(self, url):
        return url.replace(f":{self._server.port}/", f":{self.port}/")

    def start(self):
        log = self._folder / "log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [PROGRAM, "settings.ini"],
                cwd=self._folder,
                user="postgres" if os.geteuid() == 0 else None,  # it refuses to run as root
                stdout=output,
                stderr=output,
            )
        while "process up" not in log.read_text():
            if self._process.poll() is not None:
                raise RuntimeError(log.read_text())
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.wait()
