"""`tst study`: bases and heads from one file, beside the published figures."""
