"""Checks the licence of every crate that goes into the package in the working directory.

With --notices, also prints the licences' texts, which must go wherever the binary goes.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Crate = dict[str, Any]

# None of these asks more of a binary's distributor than to pass its text on.
ALLOWED = {
    "0BSD",
    "Apache-2.0",
    "Apache-2.0 WITH LLVM-exception",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "MIT-0",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
}

NOTICE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def is_allowed(expression: str) -> bool:
    """Judges an SPDX expression, in which older crates write OR as a slash."""

    def judge(flat: str) -> bool:
        choices = (choice.split(" AND ") for choice in re.split(" OR |/", flat))
        return any(all(name.strip() in ALLOWED for name in choice) for choice in choices)

    # Each innermost group gives way to a licence with the same verdict.
    while group := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(group[0], " MIT " if judge(group[1]) else " refused ")
    return judge(expression)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--notices", action="store_true")
    wants_notices = parser.parse_args().notices
    crates = dependencies()
    if refused := [label(crate) for crate in crates if not is_allowed(crate["license"] or "")]:
        sys.exit(f"These have no licence that packaging/licences.py allows: {', '.join(refused)}")
    report = notices(crates) if wants_notices else f"All {len(crates)} crates' licences are allowed"
    sys.stdout.buffer.write(f"{report}\n".encode())


if __name__ == "__main__":
    main()
