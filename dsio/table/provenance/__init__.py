"""Records how a dataset's rows were made: the recipe, the earlier versions, and the maps that were applied."""
