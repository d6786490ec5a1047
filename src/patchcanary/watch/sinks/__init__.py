"""Where events go. None of these can hold up the detection."""
