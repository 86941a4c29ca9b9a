"""Fails if sibling modules of a Rust crate import each other in a circle.

It reads the library and the binaries of every Cargo.toml under DIRECTORY, unit tests included. A
module depends on its sibling when it, or a module within it, names anything in that sibling. A
name that a parent only imports or re-exports belongs to the child that it comes from. An item that
the parent itself defines belongs to no sibling.
"""

import argparse
import os
import re
import sys
import tomllib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

Names = tuple[str, ...]

TOKEN = re.compile(
    r"""
      (?P<skip> \s+ | //[^\n]* )
    | (?P<comment> /\* )
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)    # a raw string
    | [bc]?"(?:\\.|[^"\\])*"                   # a string
    | b?'(?:\\.[^']*|[^'\\])'                  # a character, but not a lifetime
    | (?:r\#)?(?P<word>\w+)
    | :: | \.\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
COMMENT_MARK = re.compile(r"/\*|\*/")
ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
NOT_SOURCES = {"node_modules", "target"}


class Token(NamedTuple):
    text: str
    line: int


class Import(NamedTuple):
    """A path, in a `use` or anywhere else."""

    path: Names
    file: Path
    line: int


@dataclass(eq=False)
class Module:
    name: str
    parent: "Module | None" = None
    children: dict[str, "Module"] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    aliases: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    imports: list[Import] = field(default_factory=list)

    def ancestry(self) -> list["Module"]:
        """From the crate's root to this module."""
        return [*self.parent.ancestry(), self] if self.parent else [self]

    def tree(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.tree()


Graph = dict[Module, dict[Module, Import]]


def tokenize(source: str) -> Iterator[Token]:
    """Without comments. A string is one token."""
    at, line = 0, 1
    while match := TOKEN.match(source, at):
        end = match.end()
        if match["comment"]:
            end = end_of_comment(source, at)
        elif not match["skip"]:
            yield Token(match["word"] or match[0], line)
        line += source.count("\n", at, end)
        at = end


def end_of_comment(source: str, start: int) -> int:
    depth = 0
    for mark in COMMENT_MARK.finditer(source, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(source)


class Parser:
    """Reads one file's modules, items and paths."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.tokens = list(tokenize(file.read_text("utf-8")))
        self.at = 0

    def peek(self, offset: int = 0) -> str:
        at = self.at + offset
        return self.tokens[at].text if 0 <= at < len(self.tokens) else ""

    def take(self) -> str:
        self.at += 1
        return self.peek(-1)

    def read_module(self, module: Module, directory: Path, *, is_inline: bool = False) -> None:
        """Reads to the module's end. Its children's files are in `directory`."""
        depth, explicit_path = 0, None
        while self.peek() and depth >= 0:
            text, following = self.peek(), self.peek(1)
            if [self.peek(offset) for offset in range(4)] == ["#", "[", "path", "="]:
                base = directory if is_inline else self.file.parent
                explicit_path = base / self.peek(4).strip('"')
                self.at += 5
            elif text == "mod" and self.peek(2) in (";", "{"):
                self.read_child(module, directory, explicit_path)
                explicit_path = None
            elif (text, following, self.peek(2)) == ("pub", "(", "in"):
                while self.take() not in (")", ""):
                    pass
            elif text == "use" and following != "<":
                self.at += 1
                self.read_use(module, (), is_local=depth > 0)
            elif text in ITEM_KEYWORDS:
                if depth == 0:
                    module.items.add(following)
                self.at += 1
            elif text.isidentifier():
                self.read_inline_path(module)
            else:
                depth += {"{": 1, "}": -1}.get(self.take(), 0)

    def read_child(self, parent: Module, directory: Path, explicit_path: Path | None) -> None:
        _, name, ending = self.take(), self.take(), self.take()
        child = parent.children.setdefault(name, Module(name, parent))
        if ending == "{":
            self.read_module(child, explicit_path or directory / name, is_inline=True)
        elif explicit_path:
            Parser(explicit_path).read_module(child, explicit_path.parent)
        else:
            flat, nested = directory / f"{name}.rs", directory / name / "mod.rs"
            Parser(nested if nested.exists() else flat).read_module(child, directory / name)

    def read_path(self) -> Names:
        names = [self.take()]
        while self.peek() == "::" and (self.peek(1).isidentifier() or self.peek(1) == "*"):
            self.at += 1
            names.append(self.take())
        return tuple(names)

    def read_inline_path(self, module: Module) -> None:
        before, line = self.peek(-1), self.tokens[self.at].line
        path = self.read_path()
        # A single name may have come through a glob, unless it looks like a variable.
        names_an_item = len(path) > 1 or path[0][0].isupper() or self.peek() == "("
        if names_an_item and before not in (".", "::", "fn"):
            module.imports.append(Import(path, self.file, line))

    def read_use(self, module: Module, prefix: Names, *, is_local: bool) -> None:
        if self.peek() == "::":
            self.at += 1
            # No module has the empty name, so a path from `::` leads out of the crate.
            prefix = prefix or ("",)
        if self.peek() == "{":
            while self.take() in ("{", ",") and self.peek() != "}":
                self.read_use(module, prefix, is_local=is_local)
            if self.peek(-1) != "}":
                self.at += 1
            return

        line = self.tokens[self.at].line
        path = prefix + self.read_path()
        if self.peek() == "::":
            self.read_use(module, path, is_local=is_local)
            return
        if path[-1] == "self":
            path = path[:-1]
        name = path[-1]
        if self.peek() == "as":
            _, name = self.take(), self.take()
        module.imports.append(Import(path, self.file, line))
        if name == "*":
            module.globs.append(path[:-1])
        elif not is_local or name not in module.aliases:
            module.aliases[name] = path


Lookups = frozenset[tuple[Module, str]]


def resolve(start: Module, path: Names, pending: Lookups = frozenset()) -> list[Module] | None:
    """The modules that a path leads through, or None if it names nothing in this crate."""
    trail = [start]
    for position, name in enumerate(path):
        steps = look_up(trail[-1], name, pending)
        if steps is None:
            return trail if position > 0 else None
        trail += steps
    return trail


def look_up(module: Module, name: str, pending: Lookups) -> list[Module] | None:
    """The modules that lead from `module` to the definition of `name`."""
    if name == "crate":
        return module.ancestry()[:1]
    if name == "super":
        return [module.parent] if module.parent else None
    if name == "self":
        return []
    if name in module.children:
        return [module.children[name]]
    if name in module.items:
        return [Module(name, module)]
    if (module, name) in pending:
        return None
    pending |= {(module, name)}
    if name in module.aliases:
        return resolve(module, module.aliases[name], pending) or [Module(name, module)]
    for glob in module.globs:
        trail = resolve(module, glob, pending)
        if trail and (steps := look_up(trail[-1], name, pending)):
            return trail + steps
    return None


def dependencies(root: Module) -> Graph:
    """For each module, the siblings that it depends on, with the first import of each."""
    graph: Graph = defaultdict(dict)
    modules = set(root.tree())
    for module in root.tree():
        ancestry = module.ancestry()
        for found in module.imports:
            trail = resolve(module, found.path) or []
            # What lies beyond the first step aside is that module's own dependency.
            target = next((step for step in trail if step not in ancestry), None)
            if target in modules and target.parent is not module:
                source = ancestry[len(target.ancestry()) - 1]
                graph[source].setdefault(target, found)
    return graph


def shortest_route(graph: Graph, start: Module, goal: Module) -> list[Module] | None:
    routes, seen = deque([[start]]), {start}
    while routes:
        route = routes.popleft()
        if route[-1] is goal:
            return route
        for module in graph.get(route[-1], {}):
            if module not in seen:
                seen.add(module)
                routes.append([*route, module])
    return None


def circles(graph: Graph) -> Iterator[list[Module]]:
    """Short circles that between them have every edge that is on any circle."""
    edges = [(source, target) for source, targets in graph.items() for target in targets]
    closed = [
        [source, *back]
        for source, target in edges
        if (back := shortest_route(graph, target, source))
    ]
    shown: set[tuple[Module, Module]] = set()
    for circle in sorted(closed, key=len):
        if (circle[0], circle[1]) not in shown:
            shown.update(pairwise(circle))
            yield circle


def describe(circle: list[Module], graph: Graph) -> str:
    parent = "::".join(module.name for module in circle[0].ancestry()[:-1])
    lines = [f"{parent}: {' -> '.join(module.name for module in circle)}"]
    for source, target in pairwise(circle):
        path, file, line = graph[source][target]
        place = f"{os.path.relpath(file)}:{line}"
        lines.append(f"  {source.name} -> {target.name}: {place}: {'::'.join(path)}")
    return "\n".join(lines)


def crate_roots(top: Path) -> Iterator[tuple[str, Path]]:
    """The package's name and the first file of each library and binary."""
    for directory, folders, files in os.walk(top):
        folders[:] = sorted(it for it in folders if it not in NOT_SOURCES and it[0] != ".")
        if "Cargo.toml" not in files:
            continue
        package = Path(directory)
        manifest = tomllib.loads((package / "Cargo.toml").read_text("utf-8"))
        if "package" not in manifest:
            continue
        usual = ["src/lib.rs", "src/main.rs", "src/bin/*.rs", "src/bin/*/main.rs"]
        roots = {file for pattern in usual for file in package.glob(pattern)}
        targets = [manifest.get("lib", {}), *manifest.get("bin", [])]
        roots |= {package / target["path"] for target in targets if "path" in target}
        for file in sorted(roots):
            yield manifest["package"]["name"], file


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("directory", metavar="DIRECTORY", nargs="?", default=".", type=Path)
    directory = arguments.parse_args().directory
    roots = list(crate_roots(directory))
    if not roots:
        sys.exit(f"There is no Rust crate under {directory}")

    reports: list[str] = []
    for name, file in roots:
        root = Module(name)
        try:
            Parser(file).read_module(root, file.parent)
        except OSError as error:
            sys.exit(f"Cannot read a module of {name}: {error}")
        graph = dependencies(root)
        reports += (describe(circle, graph) for circle in circles(graph))
    if reports:
        print(*reports, sep="\n\n", flush=True)
        sys.exit(f"\nImport circles: {len(reports)}. Move what both sides need below them.")
    print(f"No import circles in {len(roots)} crates")


if __name__ == "__main__":
    main()
