"""Prints the licences' texts of every crate that goes into the package in the working directory.

They must go wherever the binary goes. deny.toml says which licences are allowed.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Crate = dict[str, Any]

NOTICE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def dependencies() -> list[Crate]:
    """For this machine's kind of system, without the workspace's own crates and its tests'."""
    command = ["cargo", "metadata", "--locked", "--format-version=1"]
    metadata = json.loads(subprocess.check_output([*command, "--filter-platform=host-tuple"]))
    edges = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    reached, waiting = set(), [metadata["resolve"]["root"]]
    while waiting:
        for edge in edges[waiting.pop()]:
            if edge["pkg"] not in reached and any(
                use["kind"] != "dev" for use in edge["dep_kinds"]
            ):
                reached.add(edge["pkg"])
                waiting.append(edge["pkg"])
    reached -= set(metadata["workspace_members"])
    return [crate for crate in metadata["packages"] if crate["id"] in reached]


def label(crate: Crate) -> str:
    return f"{crate['name']} {crate['version']} ({crate['license'] or 'no SPDX licence'})"


def notices(crates: list[Crate]) -> str:
    """Each distinct text once, under the crates that have it."""
    holders = defaultdict(list)
    for crate in crates:
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        files = [file for file in files if NOTICE_FILE.match(file.name) and file.is_file()]
        texts = [file.read_text("utf-8", errors="replace").strip() for file in files]
        for text in texts or [f"Its package has no licence file. See {crate['repository']}"]:
            holders[text].append(label(crate))
    return "\n\n".join("\n".join(["=" * 80, *names, "", text]) for text, names in holders.items())


if __name__ == "__main__":
    sys.stdout.buffer.write(f"{notices(dependencies())}\n".encode())
