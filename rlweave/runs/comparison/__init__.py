"""Groups of runs against each other, as a paper reports them."""
