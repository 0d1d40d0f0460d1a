"""A rejected text file is reported with its actual cause, and with remedies that the command accepts."""

import pytest

import sparkred


def write_column(directory, values):
    path = directory / "table.csv"
    path.write_text("a;y\n" + "".join(f"{value};c{index % 2}\n" for index, value in enumerate(values)))
    return path


def test_describe_rejects_letters_that_differ_by_case_among_words(tmp_path):
    path = write_column(tmp_path, ["h", "H", "Bradley", "Cassini", "Mayer"] * 4)
    with pytest.raises(sparkred.InputError, match="differ only by case"):
        sparkred.describe(path, label="y")


def test_describe_names_the_word_among_numbers_with_decimal_commas(tmp_path):
    path = write_column(tmp_path, [*(f"{number},5" for number in range(20)), "k.A."])
    with pytest.raises(sparkred.InputError, match=r"has 'k\.A\.'"):
        sparkred.describe(path, label="y")
    assert sparkred.describe(path, label="y", missing="a=k.A.").attributes[0].type == "numeric"


def test_apply_suggests_no_role_option_for_another_unit(tmp_path):
    cuts = sparkred.discretize(write_column(tmp_path, [f"{number}.5 kg" for number in range(20)]), label="y")
    with pytest.raises(sparkred.InputError, match="500 g") as error:
        sparkred.apply(write_column(tmp_path, ["500 g", "700 g"]), cuts)
    assert "categorical" not in str(error.value)
