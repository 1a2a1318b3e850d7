"""Terminal tables, plots and the HTML report, from DataFrames alone."""
