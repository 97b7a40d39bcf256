"""Shows that the fault sweep bites: takes each safety rule out of a copy of the source, and expects the sweep to fail.

The plan checker is off throughout, so that it is the simulated world that has to notice.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Edit(NamedTuple):
    path: str
    old: str
    new: str

    def applied_to(self, root: Path) -> str:
        source = (root / "shared" / self.path).read_text()
        if source.count(self.old) != 1:
            sys.exit(f"shared/{self.path} no longer has exactly one {self.old!r}")
        return source.replace(self.old, self.new)


CHECKER_OFF = Edit("core/src/check.rs", "    let index = if", "if true { return Ok(()); }\nlet index = if")
RULES = {
    "The cluster's cap": Edit("core/src/plan/ledger.rs", ".or_else(of_cluster)", ""),
    "A group's cap": Edit("core/src/plan/ledger.rs", "if passes_cap(", "if false && passes_cap("),
    "The hourly cost": Edit("core/src/plan/ledger.rs", ".or_else(of_cost)", ""),
    "A request counts before AWS shows it": Edit("core/src/plan/survey.rs", ".max(intended.unwrap_or(0))", ""),
    "A node is empty before it is terminated": Edit("core/src/plan/drains.rs", " && pods_left == 0", ""),
    "Nodes are protected before desired is lowered": Edit(
        "core/src/plan/lowering.rs", "if !guard(", "if false && !guard("
    ),
    "Protected pods stay": Edit("core/src/plan/disruption.rs", "(pod.protected_by,", "(None::<&str>,"),
    "Pods are evicted, so that budgets hold": Edit(
        "engine/src/apply.rs", "kubernetes.evict(", "kubernetes.delete_pod("
    ),
    "A cordon does not outlive its drain": Edit(
        "engine/src/apply.rs", "set_cordon(node, false)", "set_cordon(node, true)"
    ),
}


def sweep(copy: Path, seeds: int) -> str | None:
    """The first failure."""
    environment = {
        name: value for name, value in os.environ.items() if not name.endswith(("_BUILD_DIR", "_TARGET_DIR"))
    }
    build = ["cargo", "build", "--quiet", "--locked", "--release", "--package", "spotfall-sweep"]
    built = subprocess.run(
        build, cwd=copy, env=environment | {"CARGO_INCREMENTAL": "1"}, capture_output=True, text=True
    )
    if built.returncode != 0:
        sys.exit(built.stderr)
    command = [str(copy / "target/release/spotfall-sweep"), "--seeds", str(seeds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        failure = next((line.strip() for line in running.stdout or [] if line.startswith("seed ")), None)
        running.kill()
    return failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--check", action="store_true", help="only check that each rule is still where this expects it")
    arguments = parser.parse_args()
    for edit in (CHECKER_OFF, *RULES.values()):
        edit.applied_to(ROOT)
    if arguments.check:
        return 0

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "target")))
        (copy / "shared" / CHECKER_OFF.path).write_text(CHECKER_OFF.applied_to(ROOT))
        if failure := sweep(copy, arguments.seeds):
            sys.exit(f"It fails with every rule in place: {failure}")
        print("| Rule taken out | First failure |\n|---|---|")
        unnoticed = 0
        for rule, edit in RULES.items():
            path = copy / "shared" / edit.path
            original = path.read_text()
            path.write_text(edit.applied_to(copy))
            failure = sweep(copy, arguments.seeds)
            path.write_text(original)
            print(f"| {rule} | {failure or 'None'} |", flush=True)
            unnoticed += failure is None
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
