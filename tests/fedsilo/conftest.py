import sys

import pytest

from fedsilo import cli


@pytest.fixture
def command_line(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status, output and messages."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["fedsilo", *map(str, arguments)])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return run
