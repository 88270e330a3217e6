"""An editable install's compiled C is used until one of its sources changes."""

from markpatch import resources


def test_a_changed_source_makes_it_stale(tmp_path, monkeypatch):
    built, source = tmp_path / "markpatch/built", tmp_path / "c_src/drain/events.c"
    for path in (
        built / "any/drain.so",
        source,
        built.parent / "native/drain.py",
        built.parent / "arch/any/__init__.py",
    ):
        path.parent.mkdir(parents=True)
        path.write_text("")
    for name, path in {"PACKAGE": built.parent, "BUILT": built, "STAMP": built / "stamp"}.items():
        monkeypatch.setattr(resources, name, str(path))
    monkeypatch.setattr(resources, "_is_built_from_these_sources", resources._is_built_from_these_sources.__wrapped__)
    assert resources.packaged_file("any", "drain.so") is None
    (built / "stamp").write_text(resources.source_stamp())
    assert resources.packaged_file("any", "drain.so") == str(built / "any/drain.so")
    source.write_text("changed")
    assert resources.packaged_file("any", "drain.so") is None
