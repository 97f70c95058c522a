"""A plugin whose one-rank torch trainer can be given a known bug or an honest variation."""
