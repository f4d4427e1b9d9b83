"""Finding damage with a reference, with a seal or with neither, and mending it."""
