"""One module per scenario. Each defines `SCENARIO`, named as its file is, with dashes."""
