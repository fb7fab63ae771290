from fsljax.core.columns import markdown_table, plain_table


def test_columns_are_as_wide_as_their_widest_cell_on_a_terminal():
    header, rows = ["class", "n"], [["ねこちゃん", "12"], ["dog", ""]]
    assert plain_table(header, rows).splitlines() == ["class       n", "ねこちゃん  12", "dog"]
    assert markdown_table(header, rows).splitlines() == [
        "| class      | n  |",
        "| ---------- | -- |",
        "| ねこちゃん | 12 |",
        "| dog        |    |",
    ]
