from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe


def test_a_table_of_numbers_takes_a_word_for_each_row(cli):
    words = ["coadapt", "--env", "rlweave/DesignPoint-v0", "--fixed-designs"]
    config, _ = parse_recipe(RecipeFlags, "train", [*words, "0,0.5", "[-1, 0]"])
    assert config.fixed_designs == ((0, 0.5), (-1, 0))
    assert "0;1" in cli("train", *words, "0;1", code=2).err
