"""Runs commands as real processes."""

import subprocess


def run(command, *arguments, stdin=b"", status=0):
    result = subprocess.run([*command, *arguments], input=stdin, capture_output=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result.stdout.decode(), result.stderr.decode()
