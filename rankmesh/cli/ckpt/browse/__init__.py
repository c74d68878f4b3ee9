"""`rankmesh ckpt browse`: read-only pages about the runs in one folder."""
