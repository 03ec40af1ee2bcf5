"""Plain data, and the file it is stored in. Knows nothing of CUPTI or other tools' formats."""
