"""The rival defences and the controls, each a `Defence` like the guard."""
