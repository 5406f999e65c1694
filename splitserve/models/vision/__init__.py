"""What lets a model see: the one vision tower, and the decoder's side of its outputs.

- `spec`: a tower as plain values. A family in `families/` makes them from a config.
- `modules`: loads a tower's linear layers and norms.
- `patches`: cuts a tile into patches, and gives each its position.
- `layer` and `connector`: the parts of the forward pass.
- `tower`: runs those on a tile, a slice at a time.
- `decoder_inputs`: where the decoder finds the tower's outputs.
"""
