import pytest

from d2trace import shell


@pytest.mark.parametrize(
    ("platform", "text"),
    [("linux", r"go 'C:\out' 'my photos'"), ("win32", r'go C:\out "my photos"')],
)
def test_a_suggested_command_is_quoted_for_the_users_shell(monkeypatch, platform, text):
    with monkeypatch.context() as patch:
        patch.setattr(shell.sys, "platform", platform)
        found = shell.typed("go", r"C:\out", "my photos")
    assert found == text
