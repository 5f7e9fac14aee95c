"""The benchmarks of `ringway bench`. Only `report` and `plots` need the extra `bench`."""
