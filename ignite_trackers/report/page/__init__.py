"""The page of `show` and `--html`. The modules here make its data, and the script in `web` draws them."""
