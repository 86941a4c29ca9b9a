"""deny.toml and the notices, on a package whose one dependency has the licence in question."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DENY = ["cargo", "deny", "--offline", "check", "--config", ROOT / "deny.toml", "licenses"]
NOTICES = [sys.executable, ROOT / "packaging" / "notices.py"]
# The exit code of cargo-deny when its check of licences fails.
REFUSED = 4


def check(directory, licence, command=DENY, section="dependencies"):
    manifests = {
        "app": f'license = "MIT"\n[{section}]\npart = {{ path = "../part" }}',
        "part": f'license = "{licence}"' if licence else "",
    }
    for name, rest in manifests.items():
        (directory / name / "src").mkdir(parents=True)
        (directory / name / "src" / "lib.rs").touch()
        manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\nedition = "2024"\n{rest}'
        (directory / name / "Cargo.toml").write_text(manifest)
    (directory / "part" / "LICENSE-MIT").write_text("The words of the licence")
    app = directory / "app"
    subprocess.run(["cargo", "generate-lockfile", "--offline", "--quiet"], cwd=app, check=True)
    return subprocess.run(command, cwd=app, capture_output=True, text=True)


@pytest.mark.parametrize(
    "licence", ["MIT/GPL-3.0", "GPL-3.0 AND MIT OR ISC", "ISC AND (MIT OR (GPL-3.0 AND Zlib))"]
)
def test_a_crate_that_can_be_had_under_allowed_licences_is_in_the_notices(tmp_path, licence):
    assert check(tmp_path / "allowed", licence).returncode == 0
    outcome = check(tmp_path, licence, NOTICES)
    assert f"part 1.0.0 ({licence})\n\nThe words of the licence" in outcome.stdout, outcome


@pytest.mark.parametrize("licence", [None, "AGPL-3.0", "(MIT OR ISC) AND GPL-3.0"])
def test_any_other_crate_is_named(tmp_path, licence):
    outcome = check(tmp_path, licence)
    assert (outcome.returncode, "part v1.0.0" in outcome.stderr) == (REFUSED, True), outcome


def test_what_only_tests_use_is_not_judged(tmp_path):
    assert check(tmp_path, "AGPL-3.0", section="dev-dependencies").returncode == 0
