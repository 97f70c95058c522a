"""Planning runs, driving them and recording them."""
