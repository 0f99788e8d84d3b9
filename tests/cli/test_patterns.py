from d2trace.cli.patterns import expanded


def test_patterns_expand_as_in_a_shell_but_brackets_are_letters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.jpg", "a [1].jpg", "a 1.jpg", ".hidden.jpg"):
        (tmp_path / name).touch()
    assert expanded(["predict", "*.jpg"]) == ["predict", "a 1.jpg", "a [1].jpg", "b.jpg"]
    assert expanded(["a [1].*", "?.jpg", "*.png"]) == ["a [1].jpg", "b.jpg", "*.png"]
