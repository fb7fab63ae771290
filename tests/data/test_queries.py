from fsljax.data.sources.folders import list_images


def test_a_query_that_is_passed_over_is_named(tmp_path, caplog):
    for name in "a.jpg", "clip.MOV":
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [str(tmp_path / "a.jpg")]
    assert "clip.MOV" in caplog.text
