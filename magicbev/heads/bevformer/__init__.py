"""BEVFormer's encoder, from images to a grid of tokens, which UniAD and ViDAR share."""
