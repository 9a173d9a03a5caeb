from consensus.core.formatting import TextTable


def test_to_text_aligns_wide_characters_and_strips_escapes():
    table = TextTable(["city", "n"], [["北京市", "1"], ["[b]\x1b", "2"]])
    assert table.to_text().splitlines() == ["city    n", "------  -", "北京市  1", "[b]     2"]
