#!/usr/bin/env python3
"""Install the pinned test tools into .tools/, or into $SPOTFALL_TOOLS. A second run changes nothing."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
TOOLS = Path(os.environ.get("SPOTFALL_TOOLS", SCRIPTS.parent / ".tools")).resolve()
FROM_CONDA = {
    "kubernetes": [
        "etcd==3.4.16",
        "kubernetes-server==1.34.3",
        "kubernetes-client==1.34.3",
        "kubernetes-helm==4.2.0",
    ],
    "terraform": ["opentofu==1.11.5", "terraform-provider-aws==6.46.0"],
    "workflows": ["actionlint==1.7.12"],
}
NODE = "nodejs==22.12.0"
IAM_JUDGES = SCRIPTS / "requirements/iam"

# Runs in the test environment, which is the one that has py-rattler.
CONDA_INSTALL = """
import asyncio, os, sys
from rattler import VirtualPackage, install, solve

async def main(prefix, *specs):
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
# A thread of py-rattler's may still be handing over the result, and aborts the process if Python shuts down meanwhile.
os._exit(0)
"""


def ensure(name: str, pins: str, install: Callable[[Path], None]) -> None:
    folder = TOOLS / name
    stamp = folder / ".pins"
    if stamp.exists() and stamp.read_text() == pins:
        return
    print(f"Installing {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    install(folder)
    stamp.write_text(pins)


def requirements_of(name: str) -> Path:
    return SCRIPTS / "requirements" / f"{name}.txt"


def install_python_tools(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "-r", requirements_of(folder.name)], check=True)


def install_from_conda(folder: Path, packages: list[str]) -> None:
    subprocess.run([TOOLS / "test/bin/python", "-c", CONDA_INSTALL, folder, *packages], check=True)


def install_iam_judges(folder: Path) -> None:
    install_from_conda(folder, [NODE])
    shutil.copytree(IAM_JUDGES, folder, dirs_exist_ok=True)
    environment = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command = [str(folder / "bin/npm"), "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run(command, cwd=folder, env=environment, check=True)


def main() -> None:
    TOOLS.mkdir(parents=True, exist_ok=True)
    # The linters and the tests may start side by side.
    with (TOOLS / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in ("build", "test", "moto"):
            ensure(name, requirements_of(name).read_text(), install_python_tools)
        for name, packages in FROM_CONDA.items():
            ensure(name, "\n".join(packages), partial(install_from_conda, packages=packages))
        ensure("iam", NODE + (IAM_JUDGES / "package-lock.json").read_text(), install_iam_judges)


if __name__ == "__main__":
    main()
