# The Worker on a Windows host. What it prints is its result.
[Console]::Out.Write($env:DROVER_PARAM_TEXT)
