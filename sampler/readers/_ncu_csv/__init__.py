"""Parts of the reader of `ncu --csv` output."""
