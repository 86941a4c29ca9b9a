"""The check for import circles, on small crates."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("circles.py")


def check(directory: Path, sources: dict[str, str]) -> subprocess.CompletedProcess[str]:
    """The crate is nested in a workspace."""
    files = {f"outer/inner/src/{name}": text for name, text in sources.items()}
    files |= {"Cargo.toml": "[workspace]", "outer/inner/Cargo.toml": '[package]\nname = "inner"'}
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    command = [sys.executable, str(SCRIPT)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=20)


def pair(parent: str, b: str) -> dict[str, str]:
    """Siblings, of which `a` imports `b`."""
    a = "use crate::b::B; pub struct A; pub fn make() {}"
    return {"lib.rs": f"mod a; mod b; {parent}", "a.rs": a, "b.rs": f"pub struct B; {b}"}


@pytest.mark.parametrize(
    ("parent", "b"),
    [
        ("", "use crate::a::A;"),
        ("", "use super::a::*;"),
        ("struct Own;", "use crate::{Own, b::{self as me,}, a::{self, A},};"),
        ("", "use {std::fmt, crate::a};"),
        ("", "fn f<'x>(_: &'x u8) { ('\"', crate::a::make(), '\"'); }"),
        ("", "fn f() { 0..super::a::make() }"),
        ("", "macro_rules! m { () => { $crate::a::make() } }"),
        ("", "mod tests { use super::super::a::A; }"),
        ("pub use a::A;", "use crate::A;"),
        ("use self::a::A as Renamed;", "use super::Renamed;"),
        ("pub use a::*; pub use b::*;", "use super::A;"),
        ("use a::make;", "use super::*; fn f() { make() }"),
    ],
)
def test_a_circle_fails(tmp_path: Path, parent: str, b: str) -> None:
    outcome = check(tmp_path, pair(parent, b))
    assert (outcome.returncode, "inner: a -> b -> a" in outcome.stdout) == (1, True), outcome


@pytest.mark.parametrize(
    ("parent", "b"),
    [
        ("use a::A; struct Own(A);", "use super::Own;"),
        ("pub use a::*; enum Own { A }", "use super::Own::A;"),
        ("use a::A;", "use super::*; fn f(a: u8) {}"),
        ("use std::fmt;", "use super::fmt; use ::a::A; use other::a::A;"),
        ("", "/// [`crate::a::A`]\n/* /* */ crate::a::A */ fn f() {} // use crate::a;"),
        ("", 'const S: [&str; 2] = ["\\" crate::a::A", r#"" crate::a::A"#];'),
    ],
)
def test_what_is_no_import_of_a_sibling_passes(tmp_path: Path, parent: str, b: str) -> None:
    outcome = check(tmp_path, pair(parent, b))
    assert outcome.returncode == 0, outcome


def test_a_long_circle_deep_in_the_tree_is_shown_with_an_import_for_each_edge(
    tmp_path: Path,
) -> None:
    sources = {
        "main.rs": "mod top;",
        "top.rs": 'mod a; mod b; #[path = "elsewhere.rs"] mod c;',
        "top/a/mod.rs": "mod deep;",
        "top/a/deep.rs": "\nuse crate::top::b::B;",
        "top/b.rs": "pub use super::c::C as B;",
        "elsewhere.rs": "use super::a;",
    }
    assert check(tmp_path, sources).stdout.splitlines() == [
        "inner::top: a -> b -> c -> a",
        "  a -> b: outer/inner/src/top/a/deep.rs:2: crate::top::b::B",
        "  b -> c: outer/inner/src/top/b.rs:1: super::c::C",
        "  c -> a: outer/inner/src/elsewhere.rs:1: super::a",
    ]


@pytest.mark.parametrize(
    ("sources", "complaint"), [({}, "no Rust crate"), ({"lib.rs": "mod lost;"}, "lost.rs")]
)
def test_what_cannot_be_read_fails(tmp_path: Path, sources: dict[str, str], complaint: str) -> None:
    outcome = check(tmp_path, sources)
    assert (outcome.returncode, complaint in outcome.stderr) == (1, True), outcome
