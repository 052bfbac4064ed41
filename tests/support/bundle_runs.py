"""Run a bundle as its user would."""

import os
import subprocess


def start(python, bundle, folder, *arguments, status=0, environment=os.environ):
    settings = {name: x for name, x in environment.items() if name != "PYTHONPATH"}
    command = [python, bundle, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=settings)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr
