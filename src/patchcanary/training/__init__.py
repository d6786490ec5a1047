"""What all training shares: the loop, augmentation, and pasting and detecting with gradients."""
