"""Running `authsrv check`, and reading what it found."""

import json

from click.testing import CliRunner

from authsrv.cli import main


def check(environment, *options, **settings):
    env = environment | {f"AUTHSRV_{name.upper()}": value for name, value in settings.items()}
    result = CliRunner().invoke(
        main, ["check", "--json", *options], env=env, catch_exceptions=False
    )
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)}
    assert result.exit_code == (1 if failures(findings) else 0)
    assert all(findings[name]["fix"] for name in failures(findings))
    assert "hunter2" not in result.output
    return findings


def failures(findings):
    return {name: one["detail"] for name, one in findings.items() if not one["ok"]}
