"""Plain data that crosses process and storage boundaries. Needs only msgspec and numpy."""
