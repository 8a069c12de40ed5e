from batch_rl.console.table import table_lines


def test_columns_line_up_whatever_the_text():
    rows = [("name", "steps", ""), ("专家", 5, "[red]x"), ("a\nb", "1,000,000", "")]
    assert table_lines(rows, right=[1]) == [
        "name      steps",
        "专家          5  [red]x",
        r"a\nb  1,000,000",
    ]
