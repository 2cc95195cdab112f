"""A package, so that its Ray ends before the other tests begin."""
