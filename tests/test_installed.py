from d2trace.installed import is_installed


def test_a_library_is_known_by_its_installers_record_wherever_it_lies(tmp_path):
    records = {
        "lib-1.dist-info": 'lib/core.py,,\n"lib/a,b.py",,\n',
        "mine-1.dist-info": "mine.pth,,",
    }
    for name, text in records.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "RECORD").write_text(text)
    assert all(is_installed(tmp_path / name) for name in ("lib", "lib/core.py", "lib/a,b.py"))
    assert not any(is_installed(tmp_path / name) for name in ("mine/net.py", "lib/added.py"))
    assert is_installed("/usr/lib/python3/dist-packages/a.py") and not is_installed("<string>")
