"""The page, `/metrics` and `/health`. Only `server` can be imported without the `watch` extra."""
