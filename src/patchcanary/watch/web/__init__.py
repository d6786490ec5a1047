"""The page, `/metrics` and `/health`. All but `server` need the `watch` extra to be imported."""
