from types import SimpleNamespace

from simulation import terminal
from simulation.terminal import ProgressBar


def test_without_a_terminal_a_line_comes_now_and_then_with_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: second)
    monkeypatch.setattr(terminal, "time", clock)
    second = 0
    with ProgressBar() as bar:
        for second in range(40):
            bar.show(f"[red]{second}", 0.5 + second / 100, "first")
        for second in range(40, 50):
            bar.show("slower", (second - 40) / 1000, "second")
    assert capsys.readouterr().err.splitlines() == [
        "[red]16  0:00:34 left",
        "[red]32  0:00:18 left",
        "slower  0:16:32 left",
    ]


def test_a_terminal_gets_a_bar_below_the_messages(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with ProgressBar() as bar:
        bar.show("[red]:smile:", 0.5)
        bar.say("a message")
    out, err = capsys.readouterr()
    assert out == ""
    assert "[red]:smile:" in err.partition("a message")[2]


def test_a_name_cannot_steer_the_terminal(capsys):
    ProgressBar().say("skipped \x1b[2J.png\nand more")
    assert capsys.readouterr().err == "skipped \\x1b[2J.png\nand more\n"
