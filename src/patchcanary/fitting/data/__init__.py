"""The training images that every learned part shares: textures, their wearers, and camera effects."""
