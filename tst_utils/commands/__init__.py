"""One module for each `tst` command, with its `main`, and the modules that open and load a model for them."""
