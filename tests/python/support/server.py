"""The server under test. Only this module knows that it is one `belfry dev` process."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from support.wait import until


class Server:
    def __init__(self, directory: Path, *, has_postgres: bool) -> None:
        self._has_postgres = has_postgres
        self._directory = directory / "belfry"
        self._log = directory / "server.log"
        self._log.touch()
        self._process: asyncio.subprocess.Process | None = None
        self._info: dict[str, str] = {}

    @property
    def url(self) -> str:
        """What supabase-py gives its realtime client."""
        return f"{self._info['url']}/realtime/v1"

    @property
    def anon_key(self) -> str:
        return self._info["anon_key"]

    @property
    def jwt_secret(self) -> str:
        return self._info["jwt_secret"]

    @property
    def db_url(self) -> str:
        """A superuser's URL for the private Postgres."""
        assert self._info["db_url"], "Install a Postgres server, or use tests/run"
        return self._info["db_url"]

    @property
    def log(self) -> str:
        """Both output streams, over all restarts."""
        return self._log.read_text()

    async def start(self) -> None:
        """A later start takes the same port, where clients look for the server."""
        binary = os.environ.get("BELFRY_TEST_BINARY")
        assert binary, "Set BELFRY_TEST_BINARY to the path of belfry, or use tests/run"
        port = urlsplit(self.url).port if self._info else 0
        ready_file = self._directory / "dev.json"
        ready_file.unlink(missing_ok=True)

        with self._log.open("a") as log:
            process = self._process = await asyncio.create_subprocess_exec(
                binary,
                *("dev", "--dir", self._directory, "--port", str(port), "--admin-port", "0"),
                *self._postgres_flags(),
                stdout=log,
                stderr=log,
                # Every flag also reads a variable, so the caller's environment stays out.
                env={"PATH": os.environ["PATH"], "RUST_BACKTRACE": "1"},
            )
        await until(
            "the server to be ready",
            lambda: ready_file.exists() or process.returncode is not None,
            lambda: self.log,
        )
        assert process.returncode is None, "The server exited while starting"
        self._info = json.loads(ready_file.read_text())

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        assert process.returncode is None, "The server died during the test"
        process.terminate()
        try:
            await until(
                "the server to exit", lambda: process.returncode is not None, lambda: self.log
            )
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0, f"The server exited with {process.returncode}"

    async def configure(self, **fields: Any) -> None:
        """Changes the tenant. The admin API answers once nodes have the change."""
        await self._call_on_tenant("PUT", "", {"tenant": fields})

    async def reload_tenant(self) -> None:
        await self._call_on_tenant("POST", "/reload", None)

    def _postgres_flags(self) -> list[str]:
        if not self._has_postgres:
            return ["--no-postgres"]
        programs = os.environ.get("BELFRY_PG_BIN")
        return ["--pg-bin", programs] if programs else []

    async def _call_on_tenant(self, method: str, path: str, body: object) -> None:
        url = f"{self._info['admin_url']}/api/tenants/{self._info['tenant']}{path}"
        headers = {"authorization": f"Bearer {self._info['admin_token']}"}
        async with httpx.AsyncClient(trust_env=False) as client:
            response = await client.request(method, url, headers=headers, json=body)
        assert response.is_success, f"{method} {url}: {response.status_code} {response.text}"
