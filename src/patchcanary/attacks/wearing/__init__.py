"""Drawing a finished patch or garment on the people in a picture."""
