"""What a converter did to a tensor: steps that turn one file's weights into the other's, up to rounding."""
