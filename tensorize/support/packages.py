"""Put tools in the user's cache folder, without root: from Debian, conda-forge or wheels."""

from __future__ import annotations

import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from tensorize.support.errors import MissingToolError

# Written last, so that an interrupted installation is not taken for a whole one.
_COMPLETE = ".complete"
DEBIAN_KEYS = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def folder(name: str) -> Path:
    """Where `install` puts the tool. Its name should include its release."""
    return platformdirs.user_cache_path("tensorize") / "tools" / name


def installed(name: str) -> Path | None:
    return folder(name) if (folder(name) / _COMPLETE).exists() else None


def install(name: str, fill: Callable[[Path], None], again: bool = False) -> Path:
    """Have `fill` make the tool's folder, whole or not at all. `again` replaces a damaged one.

    It is filled in place, since a conda package records the path that it was installed at.
    """
    final = folder(name)
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with (final.parent.parent / f".{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if again or not installed(name):
                shutil.rmtree(final, ignore_errors=True)
                try:
                    fill(final)
                    (final / _COMPLETE).touch()
                finally:
                    if not installed(name):
                        shutil.rmtree(final, ignore_errors=True)
    except OSError as error:
        raise MissingToolError(
            f"Cannot install {name} in {final.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you may write to and that has 2 GB free."
        ) from None
    return final


def from_debian(
    packages: Sequence[str], into: Path, dependencies: bool = True, suite: str | None = None
) -> None:
    """Unpack the packages, and those of their dependencies that the system lacks, under `into`.

    Run their programs with `debian_environment`. `suite` names another release of Debian to take
    them from, which suits static programs only.
    """
    names = " ".join(packages)
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise MissingToolError(
            f"This system has no apt to fetch {names} with. "
            "Install the same with its own package manager, so that they are on PATH."
        )
    with tempfile.TemporaryDirectory(prefix="tensorize-") as name:
        archives, lists = Path(name, "archives"), Path(name, "lists")
        for place in (archives, lists):
            (place / "partial").mkdir(parents=True)
        settings = {
            "Dir::State::Lists": lists,
            "Dir::Cache": name,
            "Dir::Cache::Archives": archives,
            "Debug::NoLocking": 1,
        }
        if suite:
            Path(name, "sources.list").write_text(_source_of(suite, names))
            settings |= {
                "Dir::Etc::SourceList": Path(name, "sources.list"),
                "Dir::Etc::SourceParts": "-",
            }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        remedy = f"Check that apt can reach its mirrors, or run `sudo apt install {names}`."
        _fetch([*apt, "update"], names, remedy)
        wanted = ["install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"]
        _fetch(
            [*apt, *(wanted if dependencies else ["download"]), *packages], names, remedy, archives
        )
        into.mkdir(exist_ok=True)
        for archive in sorted(archives.glob("*.deb")):
            _fetch(["dpkg-deb", "--extract", str(archive), str(into)], names, remedy)


def _source_of(suite: str, names: str) -> str:
    """On the mirror that the system uses already, and checked against Debian's own keys."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    listed = subprocess.run(command, capture_output=True, text=True).stdout.split()
    mirror = next((x for x in listed if x.rstrip("/").endswith("/debian")), None)
    if mirror is None or not DEBIAN_KEYS.exists():
        raise MissingToolError(
            f"This system's apt has no Debian mirror to fetch {names} of {suite} from. "
            "Install it in another way, so that it is on PATH."
        )
    return f"deb [signed-by={DEBIAN_KEYS}] {mirror} {suite} main\n"


def debian_environment(root: Path) -> dict[str, str]:
    """For a child process that runs what `from_debian` unpacked."""
    libraries = [*root.glob(f"**/lib/{os.uname().machine}-linux-gnu"), root / "usr/lib"]
    added = {"PATH": [root / "usr/bin"], "LD_LIBRARY_PATH": libraries}
    return os.environ | {
        key: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(key)]))
        for key, paths in added.items()
    }


def from_conda_forge(packages: Sequence[str], into: Path) -> None:
    """Make a conda environment at `into`. Its programs run from `into/bin` as they are."""
    names = " ".join(packages)
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager is None:
        raise MissingToolError(
            f"Fetching {names} from conda-forge needs micromamba, mamba or conda on PATH. "
            "Install one of them, and try again."
        )
    options = ["--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
    remedy = f"Check that {Path(manager).name} can reach conda-forge."
    _fetch([manager, "create", "--prefix", str(into), *options, *packages], names, remedy)


def from_wheels(wheels: Sequence[str], into: Path, platform: str | None = None) -> None:
    """Unpack the wheels alone, with none of their dependencies; for another platform if given."""
    names = " ".join(wheels)
    if importlib.util.find_spec("pip"):
        installer, flag = [sys.executable, "-m", "pip", "install", "--no-input"], "--platform"
    elif uv := shutil.which("uv"):
        installer, flag = [uv, "pip", "install", "--python", sys.executable], "--python-platform"
    else:
        raise MissingToolError(
            f"Installing {names} needs pip. Run `{sys.executable} -m ensurepip`, then try again."
        )
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(into)]
    options += [flag, platform] if platform else []
    _fetch([*installer, *options, *wheels], names, "Check that pip can reach a package index.")


def _fetch(command: Sequence[str], names: str, remedy: str, cwd: Path | None = None) -> None:
    done = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        cause = ((done.stderr or done.stdout).strip().splitlines() or ["no message"])[-1]
        raise MissingToolError(f"Could not fetch {names} ({cause.strip()}). {remedy}")
